#pragma once

#include <troupe/messages/fail.hpp>

#include <cstdint>
#include <cstdio>
#include <string>
#include <string_view>

namespace troupe::cli {

/// Writes to standard output at once, or throws.
inline void emit(const std::string& text) {
  if (std::fputs(text.c_str(), stdout) < 0 || std::fflush(stdout) != 0) {
    throw system_failure("writing to standard output");
  }
}

[[nodiscard]] inline std::string counted(std::int64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

}  // namespace troupe::cli
