#pragma once

#include <troupe/actors/training/slice.hpp>
#include <troupe/messages/schemas/training.pb.h>

#include <cstdint>
#include <span>
#include <vector>

namespace troupe {

/// The part `index` of `[0, total)` cut into `parts` that differ by at most one, the longer ones first.
struct share {
  share(std::int64_t total, std::int64_t parts, std::int64_t index);

  std::int64_t first;
  std::int64_t count;
};

/// A random order of `[0, size)` that needs no memory: a Feistel network over the next power of four, applied
/// again until the result is in range.
class shuffle {
public:
  shuffle(std::int64_t size, std::uint64_t key);

  [[nodiscard]] std::int64_t operator[](std::int64_t position) const;

private:
  std::uint64_t size_;
  std::uint64_t key_;
  unsigned half_bits_;
};

/// Which samples go into which slice of which step. A pure function of the plan.
class schedule {
public:
  /// `plan.slices()` is not 0.
  explicit schedule(proto::TrainingPlan plan);

  [[nodiscard]] std::int64_t steps_per_epoch() const noexcept { return steps_per_epoch_; }
  [[nodiscard]] std::int64_t steps() const noexcept {
    return plan_.steps() > 0 ? plan_.steps() : steps_per_epoch_ * plan_.epochs();
  }

  /// There is also a save after the last step.
  [[nodiscard]] std::int64_t steps_between_saves() const {
    const std::int64_t usual = plan_.samples() > 0 ? steps_per_epoch_ : 1000;
    return plan_.checkpoint_every() > 0 ? plan_.checkpoint_every() : usual;
  }

  /// Fewer than the plan's when the step has fewer samples. The tree over such a prefix is the whole tree
  /// without its empty leaves.
  [[nodiscard]] std::int64_t slices_in(std::int64_t step) const;

  /// Those of `indices` that the step has. None past the end.
  [[nodiscard]] std::vector<slice_plan> slices_for(std::int64_t step, std::span<const int> indices) const;

private:
  [[nodiscard]] std::int64_t samples_in(std::int64_t step) const;

  proto::TrainingPlan plan_;
  std::int64_t samples_;  // Streams count as one epoch, in order.
  std::int64_t steps_per_epoch_;
};

}  // namespace troupe
