#include <troupe/runtime/os/termination.hpp>

#include <fcntl.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <mutex>
#include <utility>

namespace troupe {
namespace {

/// A signal's handler belongs to the whole process, so all its nodes share this.
struct deferred_signal {
  std::mutex mutex;
  int holders = 0;
  struct sigaction earlier{};
  std::atomic<pid_t> owner = 0;
  std::atomic<int> bell = -1;  // An eventfd. It is never closed, since a handler may be about to ring it.
  std::atomic<int> arrivals = 0;
  std::atomic<pid_t> first_sender = 0;
  std::atomic<time_point> first_time{};
};

deferred_signal& state_of(int number) {
  static constinit deferred_signal termination;
  static constinit deferred_signal interrupt;
  return number == SIGINT ? interrupt : termination;
}

bool is_passed_on(int number, int arrivals) {
  return number == SIGINT && arrivals > 1;
}

/// A signal for a process group comes once more from the launcher, which passes it on.
int count_arrival(deferred_signal& state, pid_t sender) {
  const time_point now = std::chrono::steady_clock::now();
  if (state.arrivals == 0) {
    state.first_sender = sender;
    state.first_time = now;
  } else if (sender != state.first_sender || now - state.first_time.load() < same_interrupt) {
    return state.arrivals;
  }
  return ++state.arrivals;
}

void note_signal(int number, siginfo_t* details, void* /*context*/) {
  const int saved = errno;
  deferred_signal& state = state_of(number);
  const bool is_owner = getpid() == state.owner;  // A forked child has nothing to hand over.
  if (!is_owner || is_passed_on(number, count_arrival(state, details->si_pid))) {
    sigaction(number, &state.earlier, nullptr);
    std::ignore = raise(number);
  }
  if (is_owner) {
    eventfd_write(state.bell, 1);
  }
  errno = saved;
}

class signal_hold {
public:
  signal_hold(poller& events, int number, std::function<void(bool)> on_request) : number_{number} {
    const std::lock_guard lock{state_.mutex};
    if (state_.bell < 0) {
      state_.bell = checked(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "making an eventfd");
    }
    bell_ = descriptor{checked(fcntl(state_.bell, F_DUPFD_CLOEXEC, 0), "copying a descriptor")};
    const auto on_bell = [number, tell = std::move(on_request)] {
      if (const int arrivals = state_of(number).arrivals; arrivals > 0) {
        tell(is_passed_on(number, arrivals));
      }
    };
    subscription_ = events.watch(bell_.get(), on_bell, false);
    if (state_.holders++ == 0) {
      state_.owner = getpid();
      sigaction(number, nullptr, &state_.earlier);
      struct sigaction own{};
      own.sa_sigaction = note_signal;
      own.sa_flags = SA_RESTART | SA_SIGINFO;
      if (state_.earlier.sa_handler != SIG_IGN) {
        sigaction(number, &own, nullptr);
      }
    }
  }

  ~signal_hold() {
    const std::lock_guard lock{state_.mutex};
    if (--state_.holders > 0) {
      return;
    }
    // The program may have put in a handler of its own since.
    if (struct sigaction now{}; sigaction(number_, nullptr, &now) == 0 && now.sa_sigaction == note_signal) {
      sigaction(number_, &state_.earlier, nullptr);
    }
    if (const int arrivals = state_.arrivals.exchange(0); arrivals > 0 && !is_passed_on(number_, arrivals)) {
      kill(getpid(), number_);
    }
  }

  signal_hold(const signal_hold&) = delete;
  signal_hold& operator=(const signal_hold&) = delete;

private:
  int number_;
  deferred_signal& state_ = state_of(number_);
  descriptor bell_;
  poller::subscription subscription_;
};

}  // namespace

std::shared_ptr<void> defer_signal(poller& events, int number, std::function<void(bool)> on_request) {
  return std::make_shared<signal_hold>(events, number, std::move(on_request));
}

}  // namespace troupe
