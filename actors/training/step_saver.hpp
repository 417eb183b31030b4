#pragma once

#include <troupe/actors/checkpoints/keeper.hpp>
#include <troupe/messages/training.pb.h>

#include <functional>
#include <optional>

namespace troupe {

/// A step's outcome as a checkpoint keeps it, and back.
[[nodiscard]] array store_outcome(const proto::Outcome& outcome);
[[nodiscard]] proto::Outcome restore_outcome(const array& stored);

/// The first trainer's saving: one checkpoint at a time, behind the steps that follow it.
class step_saver {
public:
  step_saver(actor_context& self, std::shared_ptr<checkpoint_keeper> keeper)
      : self_{self}, keeper_{std::move(keeper)} {}

  /// Calls `go_on` when no save is under way.
  void when_idle(std::function<void()> go_on);

  /// Call it, when idle, before the push that makes `steps` steps, and `finish` with that push's outcome.
  void start(std::int64_t steps, array user_state);
  void finish(const proto::Outcome& outcome);

  /// Moves the saves that have ended to `taken`.
  void report(proto::StepTaken& taken) { taken.mutable_checkpoints()->Swap(&ended_); }

private:
  actor_context& self_;
  std::shared_ptr<checkpoint_keeper> keeper_;
  std::optional<checkpoint_keeper::draft> draft_;
  array user_state_;
  bool busy_ = false;
  std::function<void()> waiting_;
  google::protobuf::RepeatedPtrField<proto::StepTaken::Checkpoint> ended_;
};

}  // namespace troupe
