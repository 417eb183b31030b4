#pragma once

#include <troupe/messages/fail.hpp>
#include <troupe/messages/spelling.hpp>

#include <cstdio>
#include <string>

namespace troupe::cli {

/// Writes to standard output at once, or throws.
inline void emit(const std::string& text) {
  if (std::fputs(text.c_str(), stdout) < 0 || std::fflush(stdout) != 0) {
    throw system_failure("writing to standard output");
  }
}

}  // namespace troupe::cli
