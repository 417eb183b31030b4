#pragma once

#include <troupe/runtime/os/descriptor.hpp>
#include <troupe/runtime/time.hpp>

#include <sys/types.h>

#include <csignal>
#include <deque>
#include <list>
#include <map>
#include <optional>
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
  bool is_error;     ///< Whether it was written to standard error.
  std::string text;  ///< Without the newline.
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
/// Make it on the main thread.
class child_processes {
public:
  child_processes();
  ~child_processes();

  child_processes(const child_processes&) = delete;
  child_processes& operator=(const child_processes&) = delete;

  /// From now on this thread's signals come as events. `start` and `next_event` call it.
  void take_signals();

  /// Only rank 0 gets standard input. Throws `errc::not_found` if the program cannot be run.
  pid_t start(int rank, const child_command& command);

  /// Whether no child runs, and every event has been taken.
  [[nodiscard]] bool finished() const noexcept { return running_.empty() && events_.empty(); }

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

  void signal_all(int number);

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
    std::string unfinished;
  };

  bool read_output(output& source);
  void close_output(output& source);
  void read_signals();

  sigset_t saved_mask_{};
  descriptor signals_;
  descriptor waker_;
  std::map<pid_t, int> running_;
  std::list<output> outputs_;
  std::deque<child_event> events_;
};

}  // namespace troupe::cli
