#pragma once

#include <pthread.h>

#include <csignal>

namespace troupe {

/// While it lives this thread takes no signal, and neither do the threads that it starts. None is lost: each
/// goes to another thread, or waits.
class blocked_signals {
public:
  blocked_signals() {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &saved_);
  }
  ~blocked_signals() { pthread_sigmask(SIG_SETMASK, &saved_, nullptr); }

  blocked_signals(const blocked_signals&) = delete;
  blocked_signals& operator=(const blocked_signals&) = delete;

private:
  sigset_t saved_{};
};

}  // namespace troupe
