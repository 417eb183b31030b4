#pragma once

// Inputs that find faults in arithmetic, and a comparison of bits.

#include <troupe/kernels/arithmetic/convert.hpp>

#include <tests/support/checks.hpp>

namespace troupe::test {

/// Ordinary values, any bits at all, and the special ones. They start one element after an aligned address.
template <class T>
array awkward(std::int64_t count, std::mt19937_64& random) {
  using limits = std::numeric_limits<float>;
  constexpr std::array specials{0.0F,
                                -0.0F,
                                limits::infinity(),
                                -limits::infinity(),
                                limits::quiet_NaN(),
                                limits::denorm_min(),
                                -1e-40F,
                                limits::max(),
                                65520.0F,
                                6e-8F,
                                0x1p31F,
                                -0x1p63F};
  const array made = array::allocate({element_type_of<T>, {count + 1}}).part(1, count);
  for (T& value : made.writable().values<T>()) {
    const std::uint64_t bits = random();
    if (bits % 8 == 0) {
      value = convert<T>(specials.at((bits >> 8U) % specials.size()));
    } else if (bits % 8 == 1) {
      const std::uint64_t any = random();
      std::memcpy(&value, &any, sizeof value);
    } else {
      value = convert<T>(std::normal_distribution<double>{0, 20}(random));
    }
  }
  return made;
}

/// The position of the first element whose bits differ, NaN payloads aside, or -1.
template <class T>
std::int64_t first_difference(std::span<const T> left, std::span<const T> right) {
  for (std::size_t i = 0; i < left.size(); ++i) {
    const bool both_nan = std::isnan(convert<double>(left[i])) && std::isnan(convert<double>(right[i]));
    if (!both_nan && !same_bits(left.subspan(i, 1), right.subspan(i, 1))) {
      return static_cast<std::int64_t>(i);
    }
  }
  return -1;
}

}  // namespace troupe::test
