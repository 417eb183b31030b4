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
struct sigterm_state {
  std::mutex mutex;
  int holders = 0;
  struct sigaction earlier{};
  std::atomic<pid_t> owner = 0;
  std::atomic<int> bell = -1;  // An eventfd. It is never closed, since a handler may be about to ring it.
  std::atomic<bool> requested = false;
};

constinit sigterm_state sigterm;  // NOLINT(*-avoid-non-const-global-variables)

void note_sigterm(int number) {
  const int saved = errno;
  if (getpid() == sigterm.owner) {
    sigterm.requested = true;
    eventfd_write(sigterm.bell, 1);
  } else {  // A forked child has nothing to hand over.
    sigaction(number, &sigterm.earlier, nullptr);
    std::ignore = raise(number);
  }
  errno = saved;
}

class sigterm_hold {
public:
  sigterm_hold(poller& events, std::function<void()> on_request) {
    const std::lock_guard lock{sigterm.mutex};
    if (sigterm.bell < 0) {
      sigterm.bell = checked(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "making an eventfd");
    }
    bell_ = descriptor{checked(fcntl(sigterm.bell, F_DUPFD_CLOEXEC, 0), "copying a descriptor")};
    subscription_ = events.watch(
        bell_.get(), [tell = std::move(on_request)] { sigterm.requested ? tell() : void(); }, false);
    if (sigterm.holders++ == 0) {
      sigterm.owner = getpid();
      sigaction(SIGTERM, nullptr, &sigterm.earlier);
      struct sigaction own{};
      own.sa_handler = sigterm.earlier.sa_handler == SIG_IGN ? SIG_IGN : note_sigterm;
      own.sa_flags = SA_RESTART;
      sigaction(SIGTERM, &own, nullptr);
    }
  }

  ~sigterm_hold() {
    const std::lock_guard lock{sigterm.mutex};
    if (--sigterm.holders > 0) {
      return;
    }
    // The program may have put in a handler of its own since.
    if (struct sigaction now{}; sigaction(SIGTERM, nullptr, &now) == 0 && now.sa_handler == note_sigterm) {
      sigaction(SIGTERM, &sigterm.earlier, nullptr);
    }
    if (sigterm.requested.exchange(false)) {
      kill(getpid(), SIGTERM);
    }
  }

  sigterm_hold(const sigterm_hold&) = delete;
  sigterm_hold& operator=(const sigterm_hold&) = delete;

private:
  descriptor bell_;
  poller::subscription subscription_;
};

}  // namespace

std::shared_ptr<void> defer_sigterm(poller& events, std::function<void()> on_request) {
  return std::make_shared<sigterm_hold>(events, std::move(on_request));
}

}  // namespace troupe
