#pragma once

#include <troupe/messages/half.hpp>

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <type_traits>

namespace troupe {

/// The type of an array's elements. The numbers travel between nodes.
enum class element_type : std::uint8_t {
  int8,
  int16,
  int32,
  int64,
  uint8,
  uint16,
  uint32,
  uint64,
  float16,
  bfloat16,
  float32,
  float64,
};

namespace detail {

inline constexpr int element_type_count = 12;

template <class T>
concept half_float = std::same_as<T, float16> || std::same_as<T, bfloat16>;

}  // namespace detail

/// A C++ type that arrays can hold. `std::byte` and `char` count as uint8.
template <class T>
concept element = (std::integral<T> && !std::same_as<T, bool> && sizeof(T) <= 8) || detail::half_float<T> ||
                  std::same_as<T, float> || std::same_as<T, double> || std::same_as<T, std::byte>;

template <element T>
inline constexpr element_type element_type_of = [] {
  if (detail::half_float<T>) {
    return std::same_as<T, float16> ? element_type::float16 : element_type::bfloat16;
  }
  if (std::floating_point<T>) {
    return sizeof(T) == 4 ? element_type::float32 : element_type::float64;
  }
  constexpr int width = int{sizeof(T) > 1} + int{sizeof(T) > 2} + int{sizeof(T) > 4};
  return static_cast<element_type>(std::is_signed_v<T> && !std::same_as<T, char> ? width : 4 + width);
}();

/// Calls `visitor` with a zero of the C++ type that `type` stands for.
template <class Visitor>
constexpr decltype(auto) visit(element_type type, Visitor&& visitor) {
  switch (type) {
      // clang-format off
    case element_type::int8: return visitor(std::int8_t{});
    case element_type::int16: return visitor(std::int16_t{});
    case element_type::int32: return visitor(std::int32_t{});
    case element_type::int64: return visitor(std::int64_t{});
    case element_type::uint8: return visitor(std::uint8_t{});
    case element_type::uint16: return visitor(std::uint16_t{});
    case element_type::uint32: return visitor(std::uint32_t{});
    case element_type::uint64: return visitor(std::uint64_t{});
    case element_type::float16: return visitor(float16{});
    case element_type::bfloat16: return visitor(bfloat16{});
    case element_type::float32: return visitor(float{});
    case element_type::float64: break;
      // clang-format on
  }
  return visitor(double{});
}

[[nodiscard]] constexpr std::int64_t size_of(element_type type) {
  return visit(type, [](auto zero) { return std::int64_t{sizeof zero}; });
}

[[nodiscard]] constexpr bool is_float(element_type type) {
  return type >= element_type::float16;
}

/// The enumerator's name, such as "float32".
[[nodiscard]] std::string_view to_string(element_type type);

/// The reverse of `to_string`. Throws on any other text.
[[nodiscard]] element_type parse_element_type(std::string_view name);

}  // namespace troupe
