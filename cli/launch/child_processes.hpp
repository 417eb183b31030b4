#pragma once

#include <troupe/cli/launch/line_cutter.hpp>
#include <troupe/runtime/os/descriptor.hpp>
#include <troupe/runtime/time.hpp>

#include <sys/types.h>

#include <csignal>
#include <deque>
#include <list>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <variant>
#include <vector>

namespace troupe::cli {

struct child_command {
  std::string program;                 ///< Looked up on PATH unless it has a slash.
  std::vector<std::string> arguments;  ///< From argv[0] on.
  std::vector<std::string> variables;  ///< NAME=VALUE, over this process's own.
  std::vector<int> inherited;          ///< Descriptors that stay open in it.
  bool capture_output = false;
};

struct child_exit {
  int rank;
  pid_t pid;
  int status;             ///< As from waitpid.
  bool replaces = false;  ///< A launcher sets it for a process that it started in place of another.

  [[nodiscard]] bool succeeded() const noexcept { return status == 0; }

  /// Such as "exited with status 3" or "was killed by SIGKILL".
  [[nodiscard]] std::string how() const;
};

struct child_line {
  int rank;
  bool is_error;            ///< Whether it was written to standard error.
  std::string text;         ///< Without the newline.
  bool is_redrawn = false;  ///< It has no newline yet, and is to be written over, as a progress bar is.
};

/// A child has been stopped by a signal, or goes on.
struct child_pause {
  pid_t pid;
  bool stopped;
};

/// A signal that this process got. If it came from the terminal, the children have had it too.
struct own_signal {
  int number;
  bool from_terminal;
};

/// The monostate means `wake`, or the end of the time.
using child_event = std::variant<std::monostate, child_exit, child_line, child_pause, own_signal>;

/// Throws `errc::not_found` unless there is such a program.
void check_can_run(const std::string& program);

/// The processes of one host. None outlives this object, nor this process, even if that is killed outright.
///
/// A child may be a script around the real program. So once the job is being stopped, the *orphans* that
/// children leave behind count as children too, unless they have started a session of their own, as a daemon
/// does.
///
/// Make it on the main thread.
class child_processes {
public:
  child_processes();
  ~child_processes();

  child_processes(const child_processes&) = delete;
  child_processes& operator=(const child_processes&) = delete;

  /// From now on this thread's signals come as events. `start` and `next_event` call it.
  void take_signals();

  /// They have their usual effect again.
  void release_signals();

  /// Only rank 0 gets standard input. Throws `errc::not_found` if the program cannot be run.
  pid_t start(int rank, const child_command& command);

  /// Whether no child runs, and every event has been taken.
  [[nodiscard]] bool finished() const noexcept {
    return running_.empty() && orphans_.empty() && events_.empty();
  }

  [[nodiscard]] bool has_only_orphans() const noexcept { return running_.empty() && !orphans_.empty(); }

  [[nodiscard]] bool has_events() const noexcept { return !events_.empty(); }
  /// A child's last lines come before its exit.
  [[nodiscard]] child_event next_event(std::optional<duration> limit = std::nullopt);

  /// Waits until `file` can take PIPE_BUF bytes, which gives `ready`, or until a signal comes, or for
  /// `limit`.
  struct ready {};
  [[nodiscard]] std::variant<std::monostate, ready, own_signal> await_room(int file,
                                                                           std::optional<duration> limit);

  /// Ends the wait of `next_event`. Any thread may call it.
  void wake();

  void signal(pid_t child, int number);
  void signal_all(int number);

  /// Passes on a signal that stops the job, unless the terminal has. Orphans get it too, when they come.
  void stop_all(own_signal signal);

  /// Returns when they are gone. Their exits give no events.
  void kill_all();

  /// Kills the children, and then this process with a signal that it got, as a shell expects.
  [[noreturn]] void die_of(int number);

private:
  struct output {
    int rank;
    pid_t pid;
    bool is_error;
    descriptor pipe;
    line_cutter lines;
  };

  bool read_output(output& source);
  void close_output(output& source);
  void add_line(const output& source, std::string text, bool is_redrawn);
  void drain_outputs();
  void read_signals();
  void adopt_orphans();

  sigset_t saved_mask_{};
  descriptor signals_;
  descriptor waker_;
  std::map<pid_t, int> running_;
  std::set<pid_t> orphans_;
  std::set<pid_t> inherited_;  // From the shell that has become this process, such as a `tee` for its output.
  std::optional<time_point> interrupted_at_;
  std::optional<own_signal> stop_;
  bool has_failure_ = false;
  std::list<output> outputs_;
  std::deque<child_event> events_;
};

}  // namespace troupe::cli
