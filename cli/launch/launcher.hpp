#pragma once

#include <troupe/cli/commands.hpp>
#include <troupe/cli/launch/child_processes.hpp>
#include <troupe/cli/launch/head_redial.hpp>
#include <troupe/messages/schemas/membership.pb.h>
#include <troupe/messages/schemas/training.pb.h>
#include <troupe/runtime/node.hpp>
#include <troupe/runtime/node/job_view.hpp>

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <variant>
#include <vector>

namespace troupe::cli {

/// This launcher had lost the head, or the role, and has a head again. That may be its own.
struct head_regained {
  bool is_own = false;
  bool has_new_node = false;
};

/// A member that membership has dropped, news of a training run, or why this launcher has lost its job's
/// head for good.
using job_notice = std::variant<proto::Departure, proto::RunEvent, error, head_regained>;

/// Starts this host's members of a job with its address and secret, and replaces those that die. Unless it
/// joins a job it is the head, so that any member may die. One that joins is an heir to that role.
class launcher {
public:
  /// How often a head with no process of its own looks whether other hosts still have any.
  static constexpr duration others_poll = std::chrono::milliseconds{10};

  /// `command` is "train" or "run". Throws `usage_error` if the flags are at fault.
  launcher(launch_flags flags, const std::string& command, int processes);
  ~launcher();
  launcher(const launcher&) = delete;
  launcher& operator=(const launcher&) = delete;

  /// `next_event` may replace it.
  [[nodiscard]] node& home() noexcept { return *home_; }
  [[nodiscard]] std::string address() const;
  /// Whether it has the role of head, as far as `next_event` has heard, and whether it has taken that over.
  [[nodiscard]] bool leads() const noexcept { return head_ != nullptr; }
  [[nodiscard]] bool is_successor() const noexcept { return leads() && !flags_.join.empty(); }
  /// Null unless it leads.
  [[nodiscard]] const std::shared_ptr<node>& head() const noexcept { return head_; }
  /// Before `take_ranks`. It runs on another thread, for each head that this launcher starts later.
  void prepare_heads_with(std::function<void(node&)> prepare) { prepare_ = std::move(prepare); }
  [[nodiscard]] child_processes& children() noexcept { return children_; }

  /// Call it once, before `start`. It waits for the other hosts that the job starts on.
  const proto::Reserved& take_ranks(int trainers = 0);

  /// Starts the next of its processes.
  pid_t start(child_command command);
  /// The children's next event. Exits are passed on to membership, for the sake of members that wait to join.
  [[nodiscard]] child_event next_event(std::optional<duration> limit = std::nullopt);
  /// Those since the last call. `next_event` returns when one comes.
  [[nodiscard]] std::vector<job_notice> take_notices() { return std::exchange(notices_, {}); }

  /// Whether this is the head, and the job has other launchers, or members that they have started.
  [[nodiscard]] bool has_other_hosts();
  /// Whether it will start processes again if it regains the head.
  [[nodiscard]] bool awaits_head() const noexcept {
    return outage_ && restarts_left_ > 0 && !vacancies_.empty();
  }
  [[nodiscard]] bool has_had_members();
  [[nodiscard]] bool awaits_ranks();
  /// As far as `next_event` has heard.
  [[nodiscard]] bool has_run_under_way() const noexcept { return runs_under_way_ > 0; }

  /// In a job that is traced, gives the members a moment to leave by themselves.
  void await_timelines();
  /// A training run that has no trainer then waits for one to join.
  void await_trainers();
  /// From now on it replaces nobody.
  void stop_replacing();
  /// On the job's first head, every training run then writes a checkpoint and ends. A successor is only one
  /// of the hosts, and leaves the job to the others. If they go first, `next_event` suspends the runs.
  void suspend_runs();
  /// On the job's first head: the job ends with this launcher, and no other takes the role.
  void forbid_successors();
  /// The same, and sends its processes SIGTERM.
  void terminate();
  /// Like `child_processes::die_of`, but it says goodbye to other hosts first.
  [[noreturn]] void die_of(int number);

  /// Who has gone, earliest first.
  [[nodiscard]] proto::Departures departures();

private:
  struct child {
    int rank;
    child_command command;
    std::optional<time_point> silent_at;  // When it counts as lost, if it is stopped.
    std::optional<time_point> stuck_at;   // When it counts as dead, if it was dropped and does not exit.
    bool written_off = false;
    bool is_last = false;  // Nobody takes its place.
    bool replaces = false;
  };

  struct outage {
    outage(error why, const job_view& job, duration limit, std::function<void()> on_end)
        : cause{std::move(why)}, redial{job.settings(), job.log(), limit, std::move(on_end)} {}

    error cause;
    head_redial redial;
  };

  void forward(job_notice notice);
  void listen_to_node();
  void listen_to_head(node& head);
  void stand_by();
  /// Returns false if the job is over.
  bool start_redial(const error& cause);
  void end_redial();
  pid_t spawn(int rank, child_command command);
  void take(const job_notice& notice);
  void take(child_event& event);
  void check_deadlines();
  void take(const proto::RunEvent& event);
  [[nodiscard]] child* own_child(const proto::Member& member);
  void write_off(child& dead);
  void fill_vacancies();

  launch_flags flags_;
  int processes_;
  child_processes children_;
  std::mutex mutex_;
  std::vector<job_notice> arrived_;  // From the node's loop.
  std::atomic<int> restarts_left_;
  std::atomic<time_point> replacement_due_{};  // Until then the newest one may still be on its way.
  std::function<void(node&)> prepare_ = [](node&) {};
  std::unique_ptr<node> home_;
  std::shared_ptr<node> head_;
  std::unique_ptr<outage> outage_;
  std::vector<job_notice> notices_;
  std::map<pid_t, child> running_;
  // After a run has finished they wait for the program's next, and in an outage for its end.
  std::vector<child> vacancies_;
  int runs_under_way_ = 0;
  bool has_run_finished_ = false;
  bool owes_suspension_ = false;
  pid_t newest_replacement_ = 0;
  proto::Reserved ranks_;
  int started_ = 0;
};

}  // namespace troupe::cli
