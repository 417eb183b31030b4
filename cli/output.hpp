#pragma once

#include <troupe/messages/text/fail.hpp>
#include <troupe/messages/text/spelling.hpp>

#include <cstdio>
#include <string>

namespace troupe::cli {

/// Writes to standard output at once. Throws if that fails, or an earlier write has.
inline void emit(const std::string& text) {
  if (std::fwrite(text.data(), 1, text.size(), stdout) < text.size() || std::fflush(stdout) != 0 ||
      std::ferror(stdout) != 0) {
    throw system_failure("writing to standard output");
  }
}

inline void warn(std::string_view text) {
  fmt::print(stderr, "troupe: warning: {}\n", printable(text));
}

}  // namespace troupe::cli
