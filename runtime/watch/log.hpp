#pragma once

#include <troupe/runtime/node.hpp>

#include <array>
#include <string_view>

namespace troupe {

inline constexpr std::array<std::string_view, 4> log_level_names{"debug", "info", "warning", "error"};

/// One line on standard error, such as "12:00:01.250 troupe warning [rank 2, shard] text".
void write_log(log_level level, int rank, std::string_view actor, std::string_view text);

}  // namespace troupe
