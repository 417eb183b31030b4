#pragma once

// JSON from outside. Parsed, a value takes up to 100 bytes, so a text is measured before it is parsed.

#include <troupe/messages/array_view.hpp>

#include <nlohmann/json.hpp>

#include <cstdint>
#include <string_view>

namespace troupe {

inline constexpr std::int64_t max_json_bytes = 100'000'000;  ///< That of a safetensors header.
inline constexpr std::int64_t max_json_values = 4'000'000;
inline constexpr int max_json_depth = 16;

/// Throws if it is past a limit. Writers call it too, so that nothing is stored that could not be read.
void check_json_limits(std::string_view text);

/// Throws unless it is an object, within the limits.
[[nodiscard]] nlohmann::json parse_json_object(std::string_view text);

/// Unlike `get`, these refuse fractions, and numbers that do not fit. `key` is for the error.
[[nodiscard]] std::int64_t read_integer(const nlohmann::json& value, std::string_view key);
[[nodiscard]] extents read_integers(const nlohmann::json& list, std::string_view key);

}  // namespace troupe
