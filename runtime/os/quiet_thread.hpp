#pragma once

#include <pthread.h>

#include <csignal>
#include <thread>
#include <utility>

namespace troupe {

/// Starts a thread that takes none of the program's signals.
template <class Work>
[[nodiscard]] std::thread start_quiet_thread(const char* name, Work work) {
  struct blocked_signals {
    blocked_signals() {
      sigset_t all;
      sigfillset(&all);
      pthread_sigmask(SIG_SETMASK, &all, &saved);
    }
    ~blocked_signals() { pthread_sigmask(SIG_SETMASK, &saved, nullptr); }

    sigset_t saved{};
  };
  const blocked_signals inherited;
  std::thread started{std::move(work)};
  pthread_setname_np(started.native_handle(), name);
  return started;
}

}  // namespace troupe
