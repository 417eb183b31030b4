#pragma once

#include <troupe/actors/parameters/exchange.hpp>
#include <troupe/actors/training/partial_sums.hpp>
#include <troupe/actors/training/schedule.hpp>
#include <troupe/actors/training/training.hpp>

#include <optional>

namespace troupe {

/// A training loop's side of a run, with no actor in it: it hands out slices, and turns their reports into a
/// push.
class training_state {
public:
  struct setup {
    proto::TrainingPlan plan;  ///< With the number of slices filled in.
    catalog layout;
    operator_registry operators;
    porter carrier;
    std::uint64_t stream;
    array weights;  ///< Others write them, between `finish_step` and `applied`.
    int rank;
    int trainer;
    int trainers;
    std::function<array()> allocate_gradients;
    std::function<std::string()> save_state;
    std::function<void(std::string_view)> load_state;
  };

  /// `stored` is the state of the checkpoint that has `steps` steps, if the run resumes from one.
  training_state(setup given, std::int64_t steps, std::span<const array> stored);

  training_state(const training_state&) = delete;
  training_state& operator=(const training_state&) = delete;

  /// Opens the next step. Null at the end.
  [[nodiscard]] training_step* open_step();
  [[nodiscard]] bool has_open_step() const noexcept { return open_; }

  /// Closes the open step. Its gradients are lent to the push until `applied`. Throws, and leaves the step
  /// open, if a slice has not been reported.
  [[nodiscard]] message<proto::TakeStep> finish_step();
  void applied(const proto::StepTaken& taken);

  /// For a call of `next` that has no step to apply. Gives the user their state back, if that is due.
  void begin();

  [[nodiscard]] std::vector<slice_plan> slices_for(std::int64_t step) const {
    return schedule_.slices_for(step, setup_.trainer, setup_.trainers);
  }

  [[nodiscard]] const setup& given() const noexcept { return setup_; }
  [[nodiscard]] const training_progress& progress() const noexcept { return progress_; }
  [[nodiscard]] const std::vector<saved_checkpoint>& checkpoints() const noexcept { return checkpoints_; }

private:
  friend class slice;
  friend class training_step;

  /// Until the loop's own kernels have finished.
  void wait_for_stream() const;
  void note(const proto::Outcome& outcome);
  void object(std::int64_t index, const std::string& fault);
  void add_rows(std::int64_t index, const std::string& table, std::span<const std::uint64_t> keys,
                const array_view& gradients);
  void adjust(group_settings changes);
  void report(std::int64_t index, partial_sums::partial leaf);
  [[nodiscard]] std::optional<std::string> find_fault(const partial_sums::partial& leaf) const;

  setup setup_;
  schedule schedule_;
  partial_sums sums_;
  buffer_pool row_buffers_;
  training_progress progress_;
  training_step step_{*this};
  bool open_ = false;
  std::vector<saved_checkpoint> checkpoints_;
  std::optional<array> stored_state_;

  // Of the open step.
  proto::Push push_;
  std::vector<row_batch> rows_;
  std::vector<group_settings> changes_;
};

}  // namespace troupe
