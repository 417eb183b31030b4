// A scheduler or a terminal signals every process of a job, and a trainer needs batches until it has saved.
// So its loader's workers end only at its own signal, or with it. A handler in Python is not told the sender.

#include <troupe/python/native/bindings.hpp>

#include <sys/prctl.h>
#include <unistd.h>

#include <atomic>
#include <csignal>

namespace troupe::python {
namespace {

constinit std::atomic<pid_t> worker_process = 0;
constinit std::atomic<pid_t> worker_parent = 0;
constinit std::atomic<pid_t> trainer_process = 0;

void on_stop_signal(int number, siginfo_t* details, void* /*context*/) {
  if (getpid() != worker_process) {  // A child of the worker's.
    std::ignore = std::signal(number, SIG_DFL);
    std::ignore = raise(number);
    return;
  }
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (details->si_pid == trainer_process || getppid() != worker_parent) {
    _exit(0);
  }
}

void outlive_stop_signals(pid_t trainer) {
  worker_process = getpid();
  worker_parent = getppid();
  trainer_process = trainer;
  struct sigaction own{};
  own.sa_sigaction = on_stop_signal;
  own.sa_flags = SA_SIGINFO | SA_RESTART;
  for (const int number : {SIGINT, SIGTERM}) {
    sigaction(number, &own, nullptr);
  }
}

}  // namespace

void bind_loader_worker(nb::module_& module) {
  module.def("outlive_stop_signals", outlive_stop_signals);
}

}  // namespace troupe::python
