#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace troupe {

/// Integer sums and products wrap. `min` and `max` pass NaN on.
enum class reduce_op : std::uint8_t { sum, average, product, min, max, bit_and, bit_or, bit_xor };

namespace detail {

inline constexpr std::array<std::string_view, 8> reduce_op_names{"sum", "average", "product", "min",
                                                                 "max", "and",     "or",      "xor"};

}  // namespace detail

}  // namespace troupe
