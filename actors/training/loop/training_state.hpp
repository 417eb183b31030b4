#pragma once

#include <troupe/actors/devices/client/gpu_reducer.hpp>
#include <troupe/actors/parameters/shard/exchange.hpp>
#include <troupe/actors/training/loop/partial_sums.hpp>
#include <troupe/actors/training/loop/schedule.hpp>
#include <troupe/actors/training/trainer/snapshot_pace.hpp>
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
    array_copier carrier;
    std::uint64_t stream;
    array weights;  ///< Others write them, between `finish_step` and `applied`.
    int rank;
    duration snapshot_interval;
    std::function<time_point()> now;
    /// Tells the director of a step and a slice, or -1, before the loop computes it.
    std::function<future<void>(std::int64_t, std::int64_t)> announce;
    std::function<array()> allocate_gradients;
    std::function<std::string()> save_state;
    std::function<void(std::string_view)> load_state;
  };

  /// `started` has the first assignment.
  training_state(setup given, const message<proto::StepTaken>& started);

  training_state(const training_state&) = delete;
  training_state& operator=(const training_state&) = delete;

  /// Gives the user their state back, if that is due, and opens the next step. Null at the end.
  [[nodiscard]] training_step* open_step();
  [[nodiscard]] bool has_open_step() const noexcept { return open_; }

  /// Closes the open step. Its gradients are lent to the push until `applied`. Throws, and leaves the step
  /// open, if a slice has not been reported.
  [[nodiscard]] message<proto::TakeStep> finish_step();
  void applied(const message<proto::StepTaken>& taken);

  /// Whether a GPU may still be adding this step's slices, as it may under a loop that cannot block. The push
  /// must then wait for `once_added`, which gives it an objection if an addition has failed.
  [[nodiscard]] bool is_adding() const noexcept { return adding_; }
  [[nodiscard]] future<message<proto::TakeStep>> once_added(message<proto::TakeStep> push);

  /// For a call of `next` that has no step to apply.
  void begin();
  void interrupt() noexcept { interrupted_ = true; }
  [[nodiscard]] bool interrupted() const noexcept { return interrupted_; }
  [[nodiscard]] int trainer() const noexcept { return trainer_; }
  [[nodiscard]] int trainers() const noexcept { return trainers_; }

  [[nodiscard]] std::vector<slice_plan> slices_for(std::int64_t step) const {
    return schedule_.slices_for(step, trainer_, trainers_);
  }

  /// This trainer's, in the step that was opened last.
  [[nodiscard]] std::int64_t samples_in_step() const;

  [[nodiscard]] const setup& given() const noexcept { return setup_; }
  [[nodiscard]] const training_progress& progress() const noexcept { return progress_; }
  [[nodiscard]] const std::vector<saved_checkpoint>& checkpoints() const noexcept { return checkpoints_; }
  [[nodiscard]] const std::string& shared() const noexcept { return shared_; }

private:
  friend class slice;
  friend class training_step;

  /// Until the loop's own kernels have finished.
  void wait_for_stream() const;
  void go_to(const message<proto::StepTaken>& taken);
  void announce_slice();
  void note(const proto::Outcome& outcome);
  void object(std::int64_t index, const std::string& fault);
  void add_rows(std::int64_t index, const std::string& table, std::span<const std::uint64_t> keys,
                const array_view& gradients);
  void adjust(group_settings changes);
  void share(std::string bytes);
  [[nodiscard]] std::set<int> omitted_in_step() const;
  void add(const array& term, const array& total);
  void report(std::int64_t index, partial_sums::partial leaf);
  [[nodiscard]] std::optional<std::string> find_fault(const partial_sums::partial& leaf) const;

  setup setup_;
  schedule schedule_;
  std::optional<gpu_reducer> reducer_;
  partial_sums sums_;
  buffer_pool row_buffers_;
  training_progress progress_;
  training_step step_{*this};
  bool open_ = false;
  std::vector<saved_checkpoint> checkpoints_;
  std::string shared_;
  std::optional<array> stored_state_;  // For the user to load.
  std::optional<array> first_state_;   // What they had before step 0.

  // Of this generation.
  int trainer_ = 0;
  int trainers_ = 0;
  std::int64_t replay_until_ = 0;
  std::optional<time_point> watched_until_;
  std::optional<snapshot_pace> pace_;

  // Of the open step.
  bool interrupted_ = false;
  bool adding_ = false;
  std::int64_t announced_ = -1;
  proto::Push push_;
  std::vector<row_batch> rows_;
  std::vector<group_settings> changes_;
};

}  // namespace troupe
