#include <troupe/python/native/busy_actors.hpp>
#include <troupe/runtime/loop/environment.hpp>

#include <condition_variable>
#include <csignal>
#include <vector>

namespace troupe::python {
namespace {

constexpr duration interrupt_interval = std::chrono::milliseconds{100};
constexpr int interrupts_before_warning = 10;

struct busy_thread {
  const environment* loop;
  unsigned long id;  // NOLINT(google-runtime-int): Python's type.
};

/// The GIL guards it.
std::vector<busy_thread>& busy_threads() {
  static auto* const all = new std::vector<busy_thread>;  // A node's thread may outlive the statics.
  return *all;
}

/// Returns whether there were any.
bool raise_in_busy_threads(const environment* loop) {
  bool found = false;
  in_python([&] {
    for (const busy_thread& busy : busy_threads()) {
      if (busy.loop == loop) {
        PyThreadState_SetAsyncExc(busy.id, PyExc_SystemExit);
        found = true;
      }
    }
  });
  return found;
}

/// Returns false if it was told to stop.
bool sleep_unless_stopped(const std::stop_token& stop, duration length) {
  std::mutex mutex;
  std::unique_lock lock{mutex};
  return !std::condition_variable_any{}.wait_for(lock, stop, length, [&] { return stop.stop_requested(); });
}

}  // namespace

busy_actor::busy_actor(const node& home) {
  busy_threads().push_back({&environment_of(home), PyThread_get_thread_ident()});
}

busy_actor::~busy_actor() {
  std::erase_if(busy_threads(),
                [own = PyThread_get_thread_ident()](const busy_thread& busy) { return busy.id == own; });
}

std::jthread interrupt_busy_actors(const node& home, duration grace) {
  if (environment_of(home).process().simulated) {
    return {};
  }
  return std::jthread{[loop = &environment_of(home), grace](const std::stop_token& stop) {
    struct sigaction pythons{};
    int interrupts = 0;
    for (duration pause = grace; sleep_unless_stopped(stop, pause); pause = interrupt_interval) {
      if (raise_in_busy_threads(loop) && ++interrupts == interrupts_before_warning) {
        const struct sigaction fatal{};
        sigaction(SIGINT, &fatal, &pythons);
        fmt::print(stderr, "troupe: waiting for an actor's method to return; Ctrl-C now ends the process\n");
      }
    }
    if (interrupts >= interrupts_before_warning) {
      sigaction(SIGINT, &pythons, nullptr);
    }
  }};
}

}  // namespace troupe::python
