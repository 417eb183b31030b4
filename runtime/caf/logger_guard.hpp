#pragma once

#include <caf/logger.hpp>

namespace troupe {

/// Put one around all code in which CAF may spawn an actor. Spawning leaves the calling thread with a
/// reference to the system's logger, and `~actor_system` waits until no thread has one.
struct logger_guard {
  logger_guard() = default;
  logger_guard(const logger_guard&) = delete;
  logger_guard& operator=(const logger_guard&) = delete;
  ~logger_guard() { caf::logger::set_current_actor_system(nullptr); }
};

}  // namespace troupe
