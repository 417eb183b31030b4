#pragma once

#include <troupe/actors/checkpoints/saving/checkpoint_writer.hpp>
#include <troupe/messages/schemas/training.pb.h>

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

namespace troupe {

/// A director's folder of checkpoints. It does one thing at a time, in order, so that a save of one
/// generation never meets the next one's search for a checkpoint.
class checkpoint_queue {
public:
  /// What a run starts from.
  struct newest {
    std::int64_t slices = 0;
    std::optional<std::int64_t> step;  ///< Absent if the folder has no checkpoint.
    shard_set::source stored;
  };

  /// It opens the folder when it is first searched.
  checkpoint_queue(actor_context& self, const proto::Enrol& first, proto::JobRecord::Folder log);

  /// `default_slices` is asked if neither the plan nor a checkpoint has a number.
  [[nodiscard]] future<newest> search(std::function<std::int64_t()> default_slices);
  /// These need a search to have succeeded.
  [[nodiscard]] future<void> check_seen_by(const shard_set::member& shard) const {
    return writer_->check_seen_by({&shard, 1});
  }
  [[nodiscard]] std::int64_t newest_step() const { return writer_->newest_step(); }
  /// The last step up to this one at which a save is due, or 0.
  [[nodiscard]] std::int64_t last_due(std::int64_t step) const;
  /// For shards that are at that step. It says how it went.
  [[nodiscard]] future<proto::SavedCheckpoint> save(shard_set& shards, std::int64_t step,
                                                    std::vector<array> state);
  [[nodiscard]] future<void> remove_drafts();

private:
  template <class T>
  [[nodiscard]] future<T> in_turn(std::function<future<T>()> start);

  actor_context& self_;
  checkpoint_options options_;
  proto::JobRecord::Folder log_;
  std::shared_ptr<proto::TrainingPlan> plan_;
  std::shared_ptr<checkpoint_writer> writer_;
  std::shared_ptr<std::deque<std::function<void()>>> queue_ =
      std::make_shared<std::deque<std::function<void()>>>();
};

}  // namespace troupe
