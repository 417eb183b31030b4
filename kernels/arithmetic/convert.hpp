#pragma once

// The conversion of one element from any type to any other.

#include <troupe/kernels/arithmetic/host_device.hpp>
#include <troupe/messages/element_type.hpp>

#include <bit>
#include <cmath>
#include <concepts>
#include <cstdint>
#include <limits>
#include <type_traits>

namespace troupe {

/// What arithmetic on a `T` is done in.
template <class T>
using widened = std::conditional_t<detail::half_float<T>, float, T>;

/// Narrows to float, and makes the last bit odd if anything was lost. Rounding that float to 16 bits gives
/// what rounding `value` directly would, where rounding to nearest twice might not.
template <class From>
TROUPE_HOST_DEVICE float round_to_odd(From value) {
  if constexpr (std::integral<From> && sizeof(From) == 8) {
    // A double may not hold it. Then the same trick drops its low bits first.
    constexpr From low_bits = 0x7FF;
    if (std::abs(static_cast<double>(value)) >= 0x1p53 && (value & low_bits) != 0) {
      value = (value & ~low_bits) | (low_bits + 1);
    }
  }
  const auto wide = static_cast<double>(value);
  const auto nearest = static_cast<float>(wide);
  if (std::isnan(nearest) || double{nearest} == wide) {
    return nearest;
  }
  const std::uint32_t overshoot = std::abs(double{nearest}) > std::abs(wide) ? 1 : 0;
  return std::bit_cast<float>((std::bit_cast<std::uint32_t>(nearest) - overshoot) | 1U);
}

/// To a float type: rounds once, to nearest even. Float to integer: drops the fraction, saturates, and turns
/// NaN into 0. Integer to integer: keeps the low bits.
template <class To, class From>
TROUPE_HOST_DEVICE To convert(From value) {
  if constexpr (std::same_as<To, From>) {
    return value;
  } else if constexpr (detail::half_float<From>) {
    return convert<To>(static_cast<float>(value));
  } else if constexpr (detail::half_float<To> && std::same_as<From, float>) {
    return To::from(value);
  } else if constexpr (detail::half_float<To>) {
    return To::from(round_to_odd(value));
  } else if constexpr (std::integral<To> && std::floating_point<From>) {
    using limits = std::numeric_limits<To>;
    constexpr From too_large = static_cast<From>(std::uint64_t{1} << (limits::digits - 1)) * 2;
    if (value >= too_large) {
      return limits::max();
    }
    if (value <= static_cast<From>(limits::min())) {
      return limits::min();
    }
    return std::isnan(value) ? To{0} : static_cast<To>(value);
  } else {
    return static_cast<To>(value);  // NOLINT(bugprone-signed-char-misuse): int8 holds numbers, not text.
  }
}

}  // namespace troupe
