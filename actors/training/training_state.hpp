#pragma once

#include <troupe/actors/training/parameter_layout.hpp>
#include <troupe/actors/training/partial_sums.hpp>
#include <troupe/actors/training/schedule.hpp>
#include <troupe/messages/message.hpp>

#include <optional>

namespace troupe {

/// A training loop's side of a run, with no actor in it: it hands out slices, and turns their reports into a
/// push.
class training_state {
public:
  struct setup {
    proto::TrainingPlan plan;  ///< With the number of slices filled in.
    parameter_layout layout;
    array weights;  ///< Others write them, between `finish_step` and `applied`.
    int rank;
    int trainer;
    int trainers;
    std::function<array()> allocate_gradients;
  };

  explicit training_state(setup given);

  training_state(const training_state&) = delete;
  training_state& operator=(const training_state&) = delete;

  /// Opens the next step. Null at the end.
  [[nodiscard]] training_step* open_step();
  [[nodiscard]] bool has_open_step() const noexcept { return open_; }

  /// Closes the open step. Its gradients are lent to the push until `applied`. Throws, and leaves the step
  /// open, if a slice has not been reported.
  [[nodiscard]] message<proto::Push> finish_step();
  void applied(const proto::Applied& outcome);

  [[nodiscard]] std::vector<slice_plan> slices_for(std::int64_t step) const {
    return schedule_.slices_for(step, setup_.trainer, setup_.trainers);
  }

  [[nodiscard]] const setup& given() const noexcept { return setup_; }
  [[nodiscard]] const training_progress& progress() const noexcept { return progress_; }

private:
  friend class slice;

  void report(std::int64_t index, partial_sums::partial leaf);
  [[nodiscard]] std::optional<std::string> find_fault(const partial_sums::partial& leaf) const;

  setup setup_;
  schedule schedule_;
  partial_sums sums_;
  training_progress progress_;
  training_step step_{*this};
  bool open_ = false;
  std::optional<error> objection_;
};

}  // namespace troupe
