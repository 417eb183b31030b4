#pragma once

// The arithmetic of a reduction on two elements.

#include <troupe/kernels/arithmetic/host_device.hpp>
#include <troupe/kernels/reduce_op.hpp>

#include <cmath>
#include <concepts>
#include <type_traits>

namespace troupe {

/// An average is a sum here. The bitwise reductions are for integers.
template <reduce_op Op, class T>
TROUPE_HOST_DEVICE T combine_one(T left, T right) {
  if constexpr (Op == reduce_op::min || Op == reduce_op::max) {
    const T chosen = (Op == reduce_op::min ? left < right : left > right) ? left : right;
    if constexpr (std::floating_point<T>) {
      return std::isnan(left) ? left : chosen;
    } else {
      return chosen;
    }
  } else if constexpr (std::floating_point<T>) {
    return Op == reduce_op::product ? left * right : left + right;
  } else {
    // Narrow types would be promoted to int, and overflow.
    using wrapping = std::common_type_t<std::make_unsigned_t<T>, unsigned>;
    const wrapping one{static_cast<std::make_unsigned_t<T>>(left)};
    const wrapping other{static_cast<std::make_unsigned_t<T>>(right)};
    switch (Op) {
        // clang-format off
      case reduce_op::product: return static_cast<T>(one * other);
      case reduce_op::bit_and: return static_cast<T>(one & other);
      case reduce_op::bit_or: return static_cast<T>(one | other);
      case reduce_op::bit_xor: return static_cast<T>(one ^ other);
      default: return static_cast<T>(one + other);
        // clang-format on
    }
  }
}

}  // namespace troupe
