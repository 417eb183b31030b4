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
  checkpoint_queue(actor_context& self, const proto::Enrol& first);

  /// `default_slices` is asked if neither the plan nor a checkpoint has a number.
  [[nodiscard]] future<newest> search(std::function<std::int64_t()> default_slices);
  /// These need a search to have succeeded.
  [[nodiscard]] future<void> check_seen_by(const shard_set::member& shard) const {
    return writer_->check_seen_by({&shard, 1});
  }
  [[nodiscard]] std::int64_t newest_step() const { return writer_->newest_step(); }
  /// Whether a save that was due by this step has not been made.
  [[nodiscard]] bool owes(std::int64_t step, bool is_ending) const;
  /// The last step up to this one at which a save is due, or 0.
  [[nodiscard]] std::int64_t last_due(std::int64_t step) const;
  /// Both say how it went. The first is for shards that are idle. A step that has been saved is not saved
  /// again, and gives neither a folder nor a failure.
  [[nodiscard]] future<proto::SavedCheckpoint> save(shard_set& shards, std::int64_t step,
                                                    std::vector<array> state);
  [[nodiscard]] future<proto::SavedCheckpoint> publish(const message<proto::DraftWritten>& written);
  [[nodiscard]] future<void> remove_drafts();

private:
  template <class T>
  [[nodiscard]] future<T> in_turn(std::function<future<T>()> start);
  [[nodiscard]] future<proto::SavedCheckpoint> finish(checkpoint_writer::draft started,
                                                      std::vector<array> state);

  actor_context& self_;
  checkpoint_options options_;
  std::shared_ptr<proto::TrainingPlan> plan_;
  std::shared_ptr<checkpoint_writer> writer_;
  std::shared_ptr<std::deque<std::function<void()>>> queue_ =
      std::make_shared<std::deque<std::function<void()>>>();
};

}  // namespace troupe
