#pragma once

#include <troupe/messages/threads/blocked_signals.hpp>

#include <pthread.h>

#include <thread>
#include <utility>

namespace troupe {

/// Starts a thread that takes none of the program's signals.
template <class Work>
[[nodiscard]] std::thread start_quiet_thread(const char* name, Work work) {
  const blocked_signals inherited;
  std::thread started{std::move(work)};
  pthread_setname_np(started.native_handle(), name);
  return started;
}

}  // namespace troupe
