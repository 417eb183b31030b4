#pragma once

// The two 16-bit float types. Conversions round to nearest even, and are written with selections instead
// of branches so that loops over them vectorise.

#include <bit>
#include <cstdint>

namespace troupe {

/// IEEE 754 binary16.
struct float16 {
  std::uint16_t bits;

  static constexpr float16 from(float value) {
    const auto all = std::bit_cast<std::uint32_t>(value);
    const std::uint32_t magnitude = all & 0x7FFF'FFFFU;
    // Adding 0.5 shifts a small value until its last place is that of a subnormal half, and rounds there.
    const auto subnormal =
        std::bit_cast<std::uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) - 0x3F00'0000U;
    const std::uint32_t normal = (magnitude - (112U << 23U) + 0xFFFU + ((magnitude >> 13U) & 1U)) >> 13U;
    const std::uint32_t finite = magnitude < (113U << 23U) ? subnormal : normal;
    const std::uint32_t beyond = magnitude > 0x7F80'0000U ? 0x7E00U : 0x7C00U;
    const std::uint32_t rounded = magnitude < (143U << 23U) ? finite : beyond;
    return {static_cast<std::uint16_t>(rounded | ((all >> 16U) & 0x8000U))};
  }

  explicit constexpr operator float() const {
    const std::uint32_t magnitude = bits & 0x7FFFU;
    const auto subnormal =
        std::bit_cast<std::uint32_t>(static_cast<float>(static_cast<std::int32_t>(magnitude)) * 0x1p-24F);
    const std::uint32_t normal = (magnitude << 13U) + (magnitude < 0x7C00U ? 112U << 23U : 224U << 23U);
    return std::bit_cast<float>((magnitude < 0x400U ? subnormal : normal) | ((bits & 0x8000U) << 16U));
  }
};

/// The upper half of a float32.
struct bfloat16 {
  std::uint16_t bits;

  static constexpr bfloat16 from(float value) {
    const auto all = std::bit_cast<std::uint32_t>(value);
    const std::uint32_t rounded = all + 0x7FFFU + ((all >> 16U) & 1U);
    const bool not_a_number = (all & 0x7FFF'FFFFU) > 0x7F80'0000U;
    return {static_cast<std::uint16_t>((not_a_number ? all | 0x40'0000U : rounded) >> 16U)};
  }

  explicit constexpr operator float() const { return std::bit_cast<float>(std::uint32_t{bits} << 16U); }
};

}  // namespace troupe
