#pragma once

#include <troupe/actors/checkpoints/saving/checkpoint_writer.hpp>
#include <troupe/actors/training/director/director.hpp>

#include <functional>
#include <optional>

namespace troupe {

/// A step's outcome as a checkpoint keeps it, and back.
[[nodiscard]] array store_outcome(const proto::Outcome& outcome);
[[nodiscard]] proto::Outcome restore_outcome(const array& stored);

/// The first trainer's part in keeping steps, as snapshots and as checkpoints. It tells the shards before the
/// push, and the director when they have answered. One of each kind is under way at a time, behind the steps
/// that follow.
class step_saver {
public:
  /// `on_failure` gets the generation in which the shards or the director refused.
  step_saver(actor_context& self, std::shared_ptr<shard_set> shards, director_actor director,
             std::function<void(std::int64_t, const error&)> on_failure)
      : self_{self},
        shards_{std::move(shards)},
        director_{std::move(director)},
        on_failure_{std::move(on_failure)} {}

  void use_folder(std::filesystem::path folder) { folder_ = std::move(folder); }

  /// Calls `go_on` when no checkpoint is under way, or no snapshot, or neither.
  void when_free(bool disk, bool memory, std::function<void()> go_on);
  /// Call it before the push, and `finish` after every push. It leaves out a snapshot while the last is under
  /// way.
  void start(const proto::TakeStep& step, array user_state);
  void finish(std::int64_t steps, const proto::Outcome& outcome);
  /// Drops what `start` has begun, for a push that has failed.
  void abandon() noexcept { step_ = 0; }
  /// Moves the saves that have ended to `taken`.
  void report(proto::StepTaken& taken) {
    taken.mutable_checkpoints()->MergeFrom(ended_);
    ended_.Clear();
  }

private:
  void go_on_if_free();
  void commit(message<proto::SnapshotTaken> taken);
  void publish(future<std::vector<proto::Saved>> files, message<proto::DraftWritten> written);

  actor_context& self_;
  std::shared_ptr<shard_set> shards_;
  director_actor director_;
  std::filesystem::path folder_;
  std::function<void(std::int64_t, const error&)> on_failure_;

  // Between `start` and `finish`.
  std::int64_t step_ = 0;
  array user_state_;
  std::optional<checkpoint_writer::draft> draft_;
  future<std::int64_t> captured_;

  bool saving_ = false;
  bool copying_ = false;
  bool needs_disk_ = false;
  bool needs_memory_ = false;
  std::function<void()> waiting_;
  google::protobuf::RepeatedPtrField<proto::SavedCheckpoint> ended_;
};

}  // namespace troupe
