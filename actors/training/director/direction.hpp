#pragma once

#include <troupe/actors/recovery/custodian.hpp>
#include <troupe/actors/recovery/launcher_hooks.hpp>
#include <troupe/actors/training/director/checkpoint_queue.hpp>
#include <troupe/actors/training/director/director.hpp>
#include <troupe/actors/training/director/run_members.hpp>

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <utility>
#include <vector>

namespace troupe {

/// What a director actor does. The public functions are its handlers.
///
/// Every change of the members takes one way, `recast`: halt, share the work out anew, build the shards from
/// the last snapshot, snapshot them, and wait for the trainers. A change on the way starts that again. One
/// that can wait, as a join or a leave can, first asks for a fresh snapshot, so that next to nothing is
/// redone.
class direction {
public:
  explicit direction(actor_context& self);

  void enrol(const proto::Enrol& request, const deferred<>& call);
  void resume(const proto::Resume& request, const deferred<proto::Assignment>& call);
  void commit(const message<proto::SnapshotTaken>& taken, const deferred<>& call);
  void publish(const message<proto::DraftWritten>& written, const deferred<proto::SavedCheckpoint>& call);
  void note(const proto::AtSlice& notice);
  void note(const proto::FirstStepApplied& notice);
  void finish(const proto::Finish& request, const deferred<>& call);
  void leave(std::uint64_t node);
  void end_part(const proto::EndTraining& notice);

private:
  enum class phase : std::uint8_t { gathering, building, built, running, over };

  /// How often a run with no trainer asks the launcher whether one may still come.
  static constexpr duration replacement_poll = std::chrono::milliseconds{100};

  /// A member's calls that are unanswered.
  struct open_calls {
    deferred<> enrolment;
    std::optional<std::pair<proto::Resume, deferred<proto::Assignment>>> resume;
    std::optional<deferred<>> finish;
    bool ended = false;
  };

  // The members: direction_members.cpp.
  void watch(const proto::Member& member);
  void on_gone(const proto::Member& member, const error& cause);
  void on_failure(std::uint64_t node, const error& cause, bool as_shard);
  void start_if_gathered();
  void hand_over();
  void dismiss(std::uint64_t node, const result<void>& outcome);
  void end(const result<void>& outcome);
  void end_after_save(const error& cause, std::int64_t steps, bool is_first_trainer);
  void end_if_saved();
  void recover(int rank);
  void recover_ranks();
  /// Whether a trainer may still read rows, once the run is finished.
  [[nodiscard]] bool has_readers();
  [[nodiscard]] error why_dismissed() const;
  void tell(proto::RunEvent::Kind kind, proto::RunEvent event = {}) const;
  [[nodiscard]] proto::RunEvent::Seat seat_of(std::uint64_t node);

  // The generations: direction.cpp.
  void recast();
  [[nodiscard]] std::optional<error> reason_to_stop() const;
  /// Whether this generation is for a checkpoint, and takes no step.
  [[nodiscard]] bool only_saves() const { return stopping_ || members_.all_leaving(); }
  [[nodiscard]] bool expects_replacement() const {
    return launcher_.may_replace(self_.node().now() - lost_at_);
  }
  void await_replacement();
  void find_values();
  void build(proto::Rebuild order, std::int64_t step);
  void save_if_owed(std::int64_t step);
  void on_built();
  void after_drafts(const std::function<void()>& go_on);
  void report_waiting() const;
  [[nodiscard]] error all_copies_gone() const;
  void assign_if_gathered();
  void assign(std::uint64_t node);
  /// Returns whether there was anything to tell.
  bool report(const proto::SavedCheckpoint& saved);
  [[nodiscard]] static bool is_cut_short(const proto::SavedCheckpoint& saved);
  [[nodiscard]] const proto::TrainingPlan& plan() const { return members_.first()->plan(); }
  [[nodiscard]] bool is_current(std::int64_t generation) const {
    return generation == custodian_.generation();
  }

  actor_context& self_;
  launcher_hooks& launcher_;
  run_members members_;
  custodian custodian_;
  std::optional<checkpoint_queue> checkpoints_;
  std::map<std::uint64_t, open_calls> calls_;
  std::map<std::uint64_t, int> awaited_;  // The ranks of those that the start waits for.
  std::set<std::uint64_t> watched_;
  std::set<std::uint64_t> left_;
  std::vector<int> unrecovered_;
  std::optional<error> last_loss_;
  time_point lost_at_ = self_.node().now();
  std::function<void()> cancel_timer_ = [] {};

  phase phase_ = phase::gathering;
  bool handing_over_ = false;
  bool trained_ = false;           // Trainers have had an assignment, and with it lost their first weights.
  bool finished_ = false;          // All of them have had the final weights.
  int last_first_ = -1;            // The rank that was the first trainer then, until its loop has ended.
  bool suspended_ = false;         // The launcher wants the run to stop.
  std::optional<error> stopping_;  // Why this generation only writes a checkpoint, or why the run is over.

  std::int64_t saves_over_until_ = 0;         // In this generation, well or badly.
  std::optional<std::int64_t> awaited_save_;  // The step whose save is all that the run still waits for.

  std::int64_t slices_ = 0;
  std::vector<array> state_;  // Of the committed snapshot.
  cast_list cast_;
  proto::Assignment assignment_;            // What this generation's have in common.
  std::optional<proto::RunEvent> resumed_;  // To be told after its first step.
  bool from_checkpoint_ = false;
  int calm_snapshots_ = 0;  // Since the run has passed the step of the last loss.
};

}  // namespace troupe
