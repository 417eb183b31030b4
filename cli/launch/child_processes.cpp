#include <troupe/cli/launch/child_processes.hpp>
#include <troupe/cli/launch/orphans.hpp>
#include <troupe/runtime/os/termination.hpp>

#include <fcntl.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <filesystem>
#include <ranges>
#include <span>

namespace troupe::cli {
namespace {

struct pipe_ends {
  pipe_ends() {
    std::array<int, 2> ends{};
    checked(pipe2(ends.data(), O_CLOEXEC), "making a pipe");
    reading = descriptor{ends[0]};
    writing = descriptor{ends[1]};
  }

  descriptor reading;
  descriptor writing;
};

std::vector<char*> pointers_to(const std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  std::ranges::transform(strings, std::back_inserter(pointers),
                         [](const std::string& text) { return const_cast<char*>(text.c_str()); });
  pointers.push_back(nullptr);
  return pointers;
}

std::vector<std::string> with_own_variables(std::vector<std::string> variables) {
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view own = *entry;
    const std::string_view name = own.substr(0, own.find('=') + 1);
    if (std::ranges::none_of(variables, [&](const std::string& given) { return given.starts_with(name); })) {
      variables.emplace_back(own);
    }
  }
  return variables;
}

/// Returns whether anything happened.
bool wait_for(std::span<pollfd> watched, std::optional<duration> limit) {
  const auto milliseconds =
      std::chrono::ceil<std::chrono::milliseconds>(std::max(limit.value_or(duration{}), duration{}));
  return poll(watched.data(), watched.size(), limit ? static_cast<int>(milliseconds.count()) : -1) != 0;
}

}  // namespace

void check_can_run(const std::string& program) {
  const char* path = std::getenv("PATH");  // NOLINT(concurrency-mt-unsafe): nothing sets variables.
  const std::string_view folders = program.find('/') != std::string::npos ? "."
                                   : path != nullptr                      ? path
                                                                          : "/bin:/usr/bin";
  int cause = ENOENT;
  for (const auto folder : std::views::split(folders, ':')) {
    const std::filesystem::path file = std::filesystem::path{folder.begin(), folder.end()} / program;
    if (access(file.c_str(), X_OK) == 0) {
      return;
    }
    cause = errno == EACCES ? EACCES : cause;
  }
  throw error{errc::not_found, system_failure("cannot run " + program, cause).what()};
}

std::string child_exit::how() const {
  if (!WIFSIGNALED(status)) {
    return fmt::format("exited with status {}", WEXITSTATUS(status));
  }
  const char* name = sigabbrev_np(WTERMSIG(status));
  return name != nullptr ? fmt::format("was killed by SIG{}", name)
                         : fmt::format("was killed by signal {}", WTERMSIG(status));
}

child_processes::child_processes()
    : waker_{checked(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "making an eventfd")} {
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  if (siginfo_t any{}; waitid(P_ALL, 0, &any, WEXITED | WNOHANG | WNOWAIT) == 0) {  // Else there is no child.
    std::ranges::transform(list_children(SIGKILL), std::inserter(inherited_, inherited_.end()),
                           &living_child::pid);
  }
}

void child_processes::take_signals() {
  if (signals_) {
    return;
  }
  sigset_t taken;
  sigemptyset(&taken);
  for (const int number : {SIGCHLD, SIGINT, SIGTERM, SIGQUIT, SIGUSR1, SIGUSR2}) {
    sigaddset(&taken, number);
  }
  if (struct sigaction hangup{};
      sigaction(SIGHUP, nullptr, &hangup) == 0 && hangup.sa_handler != SIG_IGN) {  // nohup
    sigaddset(&taken, SIGHUP);
  }
  std::ignore = std::signal(SIGCHLD, SIG_DFL);  // If it were ignored, there would be no exit status to read.
  pthread_sigmask(SIG_BLOCK, &taken, &saved_mask_);
  signals_ = descriptor{checked(signalfd(-1, &taken, SFD_CLOEXEC | SFD_NONBLOCK), "making a signalfd")};
}

child_processes::~child_processes() {
  kill_all();
  release_signals();
}

void child_processes::release_signals() {
  if (signals_) {
    pthread_sigmask(SIG_SETMASK, &saved_mask_, nullptr);
  }
}

pid_t child_processes::start(int rank, const child_command& command) {
  take_signals();
  const std::vector<std::string> variables = with_own_variables(command.variables);
  const std::vector<char*> argv = pointers_to(command.arguments);
  const std::vector<char*> envp = pointers_to(variables);
  const descriptor nothing{checked(open("/dev/null", O_RDONLY | O_CLOEXEC), "/dev/null")};
  std::vector<pipe_ends> captured(command.capture_output ? 2 : 0);
  pipe_ends verdict;  // Closed by a successful exec; otherwise it carries errno.
  const pid_t parent = getpid();

  const pid_t pid = checked(fork(), "starting a process");
  if (pid == 0) {  // This process has threads, so until exec the child may make only plain system calls.
    if (prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && getppid() == parent) {
      dup2(rank == 0 ? STDIN_FILENO : nothing.get(), STDIN_FILENO);
      for (std::size_t i = 0; i < captured.size(); ++i) {
        dup2(captured[i].writing.get(), STDOUT_FILENO + static_cast<int>(i));
      }
      for (const int number : command.inherited) {
        fcntl(number, F_SETFD, 0);
      }
      pthread_sigmask(SIG_SETMASK, &saved_mask_, nullptr);
      execvpe(command.program.c_str(), argv.data(), envp.data());
    }
    const int cause = errno;
    std::ignore = write(verdict.writing.get(), &cause, sizeof cause);
    _exit(127);
  }

  running_.emplace(pid, rank);
  verdict.writing = {};
  if (int cause = 0; read(verdict.reading.get(), &cause, sizeof cause) > 0) {
    throw error{errc::not_found, system_failure("cannot run " + command.program, cause).what()};
  }
  for (std::size_t i = 0; i < captured.size(); ++i) {
    fcntl(captured[i].reading.get(), F_SETFL, O_NONBLOCK);
    outputs_.push_back({rank, pid, i == 1, std::move(captured[i].reading), {}});
  }
  return pid;
}

/// Reads once, and returns whether there may be more right now.
bool child_processes::read_output(output& source) {
  std::array<char, 1U << 16U> bytes;
  const ssize_t count = source.pipe ? read(source.pipe.get(), bytes.data(), bytes.size()) : 0;
  if (count == 0) {
    close_output(source);
  }
  if (count > 0) {
    source.lines.add({bytes.data(), static_cast<std::size_t>(count)},
                     std::bind_front(&child_processes::add_line, this, std::cref(source)));
  }
  return count > 0;
}

void child_processes::close_output(output& source) {
  source.lines.finish(std::bind_front(&child_processes::add_line, this, std::cref(source)));
  source.pipe = {};
}

void child_processes::add_line(const output& source, std::string text, bool is_redrawn) {
  events_.emplace_back(child_line{source.rank, source.is_error, std::move(text), is_redrawn});
}

/// Of the children that have ended. Their orphans may write on.
void child_processes::drain_outputs() {
  for (output& source : outputs_) {
    if (!running_.contains(source.pid)) {
      // A grandchild may hold the pipe open and write for ever, so read no more than a pipe can hold.
      for (int reads = 0; reads < 16 && read_output(source); ++reads) {
      }
      if (orphans_.empty()) {
        close_output(source);
      }
    }
  }
}

void child_processes::adopt_orphans() {
  for (const auto [pid, ignores_signal] :
       stop_ ? list_children(stop_->number) : std::vector<living_child>{}) {
    if (!running_.contains(pid) && !inherited_.contains(pid) && !ignores_signal &&
        orphans_.insert(pid).second && !stop_->from_terminal) {
      kill(pid, stop_->number);
    }
  }
}

void child_processes::read_signals() {
  for (signalfd_siginfo info{}; read(signals_.get(), &info, sizeof info) > 0;) {
    const time_point now = std::chrono::steady_clock::now();
    const bool is_echo =
        info.ssi_signo == SIGINT && now - interrupted_at_.value_or(now - same_interrupt) < same_interrupt;
    interrupted_at_ = info.ssi_signo == SIGINT ? interrupted_at_.value_or(now) : interrupted_at_;
    if (info.ssi_signo != SIGCHLD && !is_echo) {
      const own_signal got{static_cast<int>(info.ssi_signo),
                           info.ssi_code == SI_KERNEL && info.ssi_signo != SIGHUP};
      stop_ = got.from_terminal ? got : stop_;  // Now, since the children's exits may be read next.
      events_.emplace_back(got);
    }
  }
  int status = 0;
  bool has_reaped = false;
  std::vector<child_exit> exits;
  for (pid_t pid = 0; (pid = waitpid(-1, &status, WNOHANG | WUNTRACED | WCONTINUED)) > 0;) {
    if (WIFSTOPPED(status) || WIFCONTINUED(status)) {
      events_.emplace_back(child_pause{pid, WIFSTOPPED(status)});
      continue;
    }
    const auto child = running_.extract(pid);
    orphans_.erase(pid);
    inherited_.erase(pid);
    has_reaped = true;
    if (child) {
      has_failure_ = has_failure_ || status != 0;
      exits.push_back({child.mapped(), pid, status});
    }
  }
  if (has_reaped) {  // Once for all, since it may read all of /proc.
    adopt_orphans();
    drain_outputs();
  }
  events_.insert(events_.end(), exits.begin(), exits.end());
}

child_event child_processes::next_event(std::optional<duration> limit) {
  take_signals();
  if (events_.empty()) {
    outputs_.remove_if([](const output& source) { return !source.pipe; });
    std::vector<pollfd> watched{{signals_.get(), POLLIN, 0}, {waker_.get(), POLLIN, 0}};
    for (const output& source : outputs_) {
      watched.push_back({source.pipe.get(), POLLIN, 0});
    }
    wait_for(watched, limit);

    eventfd_t wakes = 0;
    eventfd_read(waker_.get(), &wakes);
    auto polled = watched.begin() + 2;
    for (output& source : outputs_) {
      if (polled++->revents != 0) {
        read_output(source);
      }
    }
    read_signals();
  }
  if (events_.empty()) {
    return {};
  }
  child_event next = std::move(events_.front());
  events_.pop_front();
  return next;
}

std::variant<std::monostate, child_processes::ready, own_signal> child_processes::await_room(
    int file, std::optional<duration> limit) {
  std::array watched{pollfd{file, POLLOUT, 0}, pollfd{signals_.get(), POLLIN, 0}};
  if (wait_for(std::span{watched}.first(1), duration{})) {
    return ready{};
  }
  while (true) {
    const auto signal = std::ranges::find_if(
        events_, [](const child_event& event) { return std::holds_alternative<own_signal>(event); });
    if (signal != events_.end()) {
      const own_signal taken = std::get<own_signal>(*signal);
      events_.erase(signal);
      return taken;
    }
    if (!wait_for(watched, limit)) {
      return {};
    }
    if (watched[0].revents != 0) {
      return ready{};
    }
    read_signals();
  }
}

void child_processes::wake() {
  eventfd_write(waker_.get(), 1);
}

void child_processes::signal(pid_t child, int number) {
  if (running_.contains(child)) {
    kill(child, number);
  }
}

void child_processes::signal_all(int number) {
  for (const auto& [pid, rank] : running_) {
    kill(pid, number);
  }
  for (const pid_t pid : orphans_) {
    kill(pid, number);
  }
}

void child_processes::stop_all(own_signal signal) {
  stop_ = signal;
  if (!signal.from_terminal) {
    signal_all(signal.number);
  }
  adopt_orphans();
}

void child_processes::kill_all() {
  const bool is_clean_end = running_.empty() && !stop_ && !has_failure_;
  signal_all(SIGSTOP);  // So that none lives to report the death of another.
  signal_all(SIGKILL);
  for (const auto& [pid, rank] : std::exchange(running_, {})) {
    waitpid(pid, nullptr, 0);
  }
  orphans_.clear();
  for (bool more = !is_clean_end; more;) {  // An orphan leaves orphans in turn.
    more = false;
    for (const living_child& orphan : list_children(SIGKILL)) {
      more = (!inherited_.contains(orphan.pid) && kill(orphan.pid, SIGKILL) == 0 &&
              waitpid(orphan.pid, nullptr, 0) > 0) ||
             more;
    }
  }
}

void child_processes::die_of(int number) {
  kill_all();
  std::ignore = std::fflush(nullptr);
  std::ignore = std::signal(number, SIG_DFL);
  sigset_t none;
  sigemptyset(&none);
  pthread_sigmask(SIG_SETMASK, &none, nullptr);
  std::ignore = raise(number);
  _exit(128 + number);
}

}  // namespace troupe::cli
