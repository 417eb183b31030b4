#include <troupe/kernels/arithmetic/exact_sum.hpp>
#include <troupe/kernels/cpu/ieee_mode.hpp>

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

namespace troupe {
namespace {

constexpr unsigned digit_bits = 32;
constexpr std::uint64_t digit_mask = (std::uint64_t{1} << digit_bits) - 1;

}  // namespace

void exact_sum::add(double term) {
  if (!std::isfinite(term)) {
    digits_.back() = 1;
    return;
  }
  const auto bits = std::bit_cast<std::uint64_t>(std::abs(term));
  const std::uint64_t exponent = bits >> 52U;
  const std::uint64_t hidden_bit = std::uint64_t{1} << 52U;
  const std::uint64_t significand = (bits & (hidden_bit - 1)) | (exponent > 0 ? hidden_bit : 0);
  const std::uint64_t place = std::max<std::uint64_t>(exponent, 1) - 1;
  const std::uint64_t shift = place % digit_bits;
  const std::uint64_t upper = significand >> (digit_bits - shift);
  digits_[place / digit_bits] += (significand << shift) & digit_mask;
  digits_[(place / digit_bits) + 1] += upper & digit_mask;
  digits_[(place / digit_bits) + 2] += upper >> digit_bits;
  if (++uncarried_ == 1U << 30U) {
    carry();
  }
}

void exact_sum::add(std::span<const std::uint64_t> other) {
  for (std::size_t i = 0; i < std::min(other.size(), digits_.size()); ++i) {
    digits_[i] += other[i];
  }
  carry();
}

void exact_sum::carry() {
  for (std::size_t i = 0; i + 1 < digits_.size(); ++i) {
    digits_[i + 1] += std::exchange(digits_[i], digits_[i] & digit_mask) >> digit_bits;
  }
  uncarried_ = 0;
}

std::span<const std::uint64_t> exact_sum::digits() {
  carry();
  return digits_;
}

double exact_sum::total() {
  const cpu::ieee_mode mode;
  double sum = 0;
  int exponent = -1074;
  for (const std::uint64_t digit : digits()) {
    sum += std::ldexp(static_cast<double>(digit), std::exchange(exponent, exponent + int{digit_bits}));
  }
  return sum;
}

}  // namespace troupe
