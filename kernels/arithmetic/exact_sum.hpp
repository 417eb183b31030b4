#pragma once

#include <array>
#include <cstdint>
#include <span>

namespace troupe {

/// Adds doubles that are not negative, without rounding, so that neither order nor grouping changes the
/// total. It is a fixed-point number as wide as the range of a double, in digits of 32 bits with room for
/// carries.
class exact_sum {
public:
  /// An infinity or a NaN makes the total infinite.
  void add(double term);

  /// Adds what `digits` of another sum gave.
  void add(std::span<const std::uint64_t> other);

  [[nodiscard]] std::span<const std::uint64_t> digits();

  /// Within one unit in the last place.
  [[nodiscard]] double total();

private:
  void carry();

  std::array<std::uint64_t, 68> digits_{};  // The first counts units of 2^-1074, and the last infinities.
  std::uint32_t uncarried_ = 0;
};

}  // namespace troupe
