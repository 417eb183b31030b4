#pragma once

#include <troupe/actors/recovery/controller.hpp>
#include <troupe/actors/recovery/launcher_hooks.hpp>
#include <troupe/actors/training/director/checkpoint_queue.hpp>
#include <troupe/actors/training/director/pace_book.hpp>
#include <troupe/actors/training/director/run_members.hpp>
#include <troupe/actors/training/director/run_parts.hpp>
#include <troupe/actors/training/director/slice_dealer.hpp>
#include <troupe/actors/training/director/stall.hpp>
#include <troupe/actors/training/loop/schedule.hpp>
#include <troupe/actors/training/trainer/trainer.hpp>

#include <chrono>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

namespace troupe {

/// What a director actor does. The public functions are its handlers. Each notes what has happened and calls
/// `reconsider`, which starts the next operation unless one is under way.
///
/// A loss starts a *generation* at once: the survivors keep their slices and take on those that are left. All
/// else waits for a *meeting*, a step after which every trainer waits for the director. There it takes
/// checkpoints, lets trainers come and go, shares the slices anew, and ends the run.
class run_control {
public:
  struct open_enrolment {
    proto::Enrol request;
    deferred<> call;
  };

  run_control(actor_context& self, int run);

  /// Comes before `enrol`. `returned` are those who have come while the director waited for an earlier one's
  /// members, and `catch_up` calls the handlers of all else that they have said.
  void start(const run_history& history, const std::vector<open_enrolment>& returned,
             const std::function<void()>& catch_up);

  void enrol(const proto::Enrol& request, const deferred<>& call);
  void meet(const proto::Meet& request, const deferred<proto::LoopState>& call);
  void note(const proto::Ready& notice);
  void note(const proto::AtSlice& notice);
  void note(const proto::FirstStepApplied& notice);
  void note(const proto::Pace& notice);
  void note(const proto::Keepers& added) { keepers_.MergeFrom(added); }
  [[nodiscard]] const proto::Keepers& keepers() const noexcept { return keepers_; }
  void leave(std::uint64_t node);
  void end_part(const proto::EndTraining& notice);

private:
  using role = run_members::role;
  using departure = run_members::departure;
  using node_list = std::vector<std::uint64_t>;
  using steps_by_node = std::map<std::uint64_t, std::int64_t>;

  enum class phase : std::uint8_t { gathering, idle, busy, over };
  enum class stage : std::uint8_t { unstarted, training, finished };
  /// A newcomer's loop waits in this run, is on its way here, or will wait in another run first.
  enum class arrival : std::uint8_t { ready, busy, late };

  /// Why the run ends before its last step.
  struct stop {
    enum class saving : std::uint8_t {
      never,
      at_meeting,
      now_or_at_meeting,  ///< Now, if the first trainer has the state of the step that the shards are at.
      now_or_never,
    };

    error cause;
    saving saves;
  };

  /// A step that the shards are at, and from which no trainer goes on before the director lets it.
  struct standstill {
    std::int64_t steps;
    bool is_level = true;  ///< Without sync, the slices of lost trainers may be further.
  };

  /// A member's calls that are unanswered.
  struct open_calls {
    deferred<> enrolment;
    std::optional<std::pair<std::int64_t, deferred<proto::LoopState>>> meeting;
    std::int64_t meeting_number = 0;
    bool lacks_state = false;  ///< Its first weights are not the first trainer's.
    bool is_told_to_wait = false;
    bool has_ended = false;
    time_point seen_at;  ///< When its trainer last said where its loop is.
  };

  /// What a trainer lacks of a lost director's last assignment.
  struct arrears {
    std::set<int> slices;  ///< That it has.
    node_list admitted;
  };

  /// How often a run with no trainer asks the launcher whether one may still come.
  static constexpr duration replacement_poll = std::chrono::milliseconds{100};

  // Going on from a lost director: run_control_takeover.cpp.
  void take_over(const run_history& history, const std::vector<open_enrolment>& returned,
                 const proto::Enrol& newest, const std::function<void()>& catch_up);
  void inherit_member(const open_enrolment& returned, const proto::Assignment& last);
  /// Lets go those whom the lost director has left at a meeting that it had ended.
  void end_past_meetings(const std::vector<open_enrolment>& returned, std::int64_t passed);
  void take_over_folder();
  void make_up_arrears(std::uint64_t node, proto::Assignment& part, std::vector<int>& hand);

  // Members coming and going: run_control_members.cpp.
  void await_ranks(const std::set<std::uint64_t>& dismissed);
  void admit(const proto::Enrol& request, const deferred<>& call);
  void open_folder();
  void close_log(const std::function<void()>& go_on);
  void dismiss_all(const result<void>& outcome);
  void tell_of_start(std::int64_t steps, std::size_t trainers, bool is_inherited);
  void watch(const proto::Member& member);
  void vet(std::uint64_t node);
  void on_gone(const proto::Member& member, const error& cause);
  void on_failure(std::uint64_t node, const error& cause);
  void start_if_gathered();
  /// Returns whether the generation has needed that member.
  bool dismiss(std::uint64_t node, const result<void>& outcome);
  void drop(std::uint64_t node, const error& cause);
  void end(const result<void>& outcome);
  void recover(int rank);
  void recover_ranks();
  /// Whether a trainer may still read rows, once the run is finished.
  [[nodiscard]] bool has_readers() const;
  [[nodiscard]] error why_dismissed() const;
  void tell(proto::RunEvent::Kind kind, proto::RunEvent event = {}) const;
  [[nodiscard]] proto::RunEvent::Seat seat_of(std::uint64_t node);
  [[nodiscard]] trainer_actor trainer_on(std::uint64_t node);
  [[nodiscard]] shard_set::member shard_on(std::uint64_t node);

  // What to do next, and meetings: run_control_meetings.cpp.
  void reconsider();
  void go_idle();
  [[nodiscard]] std::optional<stop> reason_to_stop() const;
  [[nodiscard]] bool awaits_trainers() const {
    return launcher_.awaits_trainers || inherited_.awaits_trainers();
  }
  [[nodiscard]] bool expects_replacement() const {
    return launcher_.may_replace(self_.node().now() - lost_at_);
  }
  /// While the shards hold nothing.
  [[nodiscard]] bool can_load() const;
  void wait_for_trainers();
  [[nodiscard]] bool is_enough(std::size_t trainers) const;
  [[nodiscard]] node_list staying_trainers() const;
  [[nodiscard]] node_list candidates(arrival latest) const;
  [[nodiscard]] node_list admissible() const;
  void let_newcomers_wait();
  [[nodiscard]] bool wants_meeting();
  void call_meeting();
  [[nodiscard]] std::int64_t meeting_after(const steps_by_node& paused, std::int64_t applied) const;
  [[nodiscard]] std::optional<standstill> gathered() const;
  /// Throws if the state to be shared would not be that of the trainer whose first weights count.
  [[nodiscard]] bool must_share_first_state();
  void hold_meeting(const standstill& at);
  /// Returns whether it has started a generation, or waits for trainers.
  bool regroup();
  void release();
  void finish();
  void save(std::int64_t steps);
  void on_saved(const proto::SavedCheckpoint& saved);
  void fetch_state(const std::function<void()>& go_on);
  void after_drafts(const std::function<void()>& go_on);

  // Slow and hung trainers: run_control_pace.cpp.
  [[nodiscard]] std::vector<int> shares(const node_list& trainers) const {
    return paces_.shares(slices_in_step(), trainers);
  }
  [[nodiscard]] bool has_dealt(const node_list& trainers) const {
    return dealer_.has_dealt(trainers, shares(trainers), dealing());
  }
  /// Whether the loops read from the shards, also in the middle of a step and after the last.
  [[nodiscard]] bool loops_read_shards() const {
    return !plan().catalog().tables().empty() || plan().catalog().shards_weights();
  }
  [[nodiscard]] slice_dealer::order dealing() const {
    return plan().catalog().shards_weights() ? slice_dealer::order::in_turns : slice_dealer::order::in_runs;
  }
  /// The trainers' shortest `timeout`.
  [[nodiscard]] duration time_limit();
  void keep_watch();
  void look_for_stall(duration limit);
  void end_stall(const std::vector<sighting>& trainers, duration limit);

  // Generations: run_control_generations.cpp.
  void change();
  void pause_trainers(bool halts, const std::function<void(const std::function<void()>&)>& meanwhile,
                      const std::function<void(const steps_by_node&)>& go_on);
  void aim();
  [[nodiscard]] bool can_retire_now(const run_members::entry& member);
  [[nodiscard]] bool is_pressed();
  [[nodiscard]] controller::terms terms(bool is_between_steps) const;
  void go_on_or_back(const steps_by_node& paused);
  /// For a run with no trainer that has started. Returns whether one could go on from what the shards hold.
  bool stand_empty();
  /// Whether a stop that was asked for needs no more steps. If not, it will save at the next meeting.
  bool stops_where_halted();
  void go_on(const steps_by_node& paused);
  /// Whether a trainer that has not started, and so has them, may still come.
  [[nodiscard]] bool awaits_first_weights() const;
  void go_back(const steps_by_node& paused);
  void plan_warm_start(const std::function<void()>& go_on);
  void load(const checkpoint_queue::newest& found, const steps_by_node& paused);
  void start_from(const checkpoint_queue::newest& found, const steps_by_node& paused,
                  const node_list& trainers);
  void assign(proto::Assignment common, const node_list& trainers, bool is_between_steps);
  [[nodiscard]] error all_copies_gone() const;
  [[nodiscard]] const proto::TrainingPlan& plan() const { return members_.first()->plan(); }
  [[nodiscard]] bool has_own_optimizer() const { return plan().catalog().returns_sums(); }
  [[nodiscard]] bool is_sync() const { return consistency_of(plan().catalog()).is_sync(); }
  [[nodiscard]] int slices_in_step() const {
    return static_cast<int>(
        std::min({slices_, plan().batch(), plan().samples() > 0 ? plan().samples() : slices_}));
  }
  [[nodiscard]] std::int64_t total_steps() const { return schedule{plan()}.steps(); }

  actor_context& self_;
  std::string run_;
  launcher_hooks& launcher_;
  proto::RunNote inherited_;
  phase phase_ = phase::gathering;
  stage stage_ = stage::unstarted;
  std::optional<stop> stop_;
  bool is_suspended_ = false;  // The launcher wants the run to stop.

  run_members members_;
  std::map<std::uint64_t, open_calls> calls_;
  std::map<std::uint64_t, int> awaited_;  // The ranks of those that the start waits for.
  std::set<std::uint64_t> watched_;
  std::set<std::uint64_t> left_;
  std::set<std::uint64_t> not_late_;  // As in proto::Enrol.
  std::set<std::uint64_t> expected_;  // Admitted by another run, and yet to enrol in this one.
  std::vector<int> unrecovered_;
  int last_first_ = -1;  // The rank that was trainer 0 at the last step, or -1 once its loop has ended.
  std::optional<error> last_loss_;
  time_point lost_at_ = self_.node().now();
  bool is_loss_new_ = false;  // No assignment has followed it yet.
  std::function<void()> cancel_timer_ = [] {};
  std::optional<int> reported_waiting_;  // With that many trainers.

  controller control_;
  slice_dealer dealer_;
  pace_book paces_;
  time_point released_at_;  // When the trainers last stopped waiting for the director.
  std::function<void()> stop_watching_ = [] {};
  node_list trainers_;  // Of the last assignment.
  std::int64_t slices_ = 0;
  std::int64_t replay_until_ = 0;
  std::int64_t watched_until_ = 0;
  std::optional<proto::RunEvent> resumed_;  // To be told after the next step.

  std::int64_t next_meeting_ = 0;         // 0 for none.
  std::optional<standstill> standstill_;  // Where it is not a meeting.
  std::optional<message<proto::LoopState>> state_;
  proto::Keepers keepers_;
  std::optional<proto::WarmStart> warm_start_;
  std::vector<std::string> unmatched_;
  std::map<std::uint64_t, arrears> arrears_;
  std::int64_t summed_ = 0;  // Under an own optimizer: the steps whose sums all trainers had when last asked.

  std::optional<checkpoint_queue> checkpoints_;
  std::int64_t saved_until_ = 0;  // The step of the newest save that no loss has cut short, ended or not.
  bool has_log_ = false;          // The job may keep its log in the folder.
  bool is_saving_ = false;
  bool owes_save_ = false;
};

}  // namespace troupe
