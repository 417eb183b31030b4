#pragma once

#include <troupe/actors/training/loop/push_builder.hpp>
#include <troupe/actors/training/loop/schedule.hpp>
#include <troupe/actors/training/loop/slice_book.hpp>
#include <troupe/actors/training/loop/term_stream.hpp>
#include <troupe/actors/training/trainer/stored_state.hpp>
#include <troupe/actors/training/trainer/weight_spans.hpp>
#include <troupe/actors/training/training.hpp>

#include <optional>

namespace troupe {

/// A training loop's side of a run, with no actor in it: it hands out steps and slices, says what to ask of
/// the trainer, and takes the answers.
class training_state {
public:
  struct setup : push_builder::setup {
    proto::TrainingPlan plan;  ///< With the number of slices filled in.
    operator_registry operators;
    weight_spans weights;  ///< Others write them, while the trainer applies a step.
    std::function<time_point()> now;
    /// Tells the director of a step and a slice, or -1, before the loop computes it.
    std::function<future<void>(std::int64_t, std::int64_t)> announce;
    std::function<future<void>(message<proto::TakeStep>)> send_early;
    std::function<array(array_spec)> take_room_for_term;
    std::function<std::string()> save_state;
    std::function<void(std::string_view)> load_state;
  };

  /// What the loop does after an answer.
  enum class turn : std::uint8_t {
    ask_again,  ///< Makes the same request in the new generation.
    go_on,
  };

  /// `started` has the first assignment.
  training_state(setup given, const message<proto::StepTaken>& started);

  training_state(const training_state&) = delete;
  training_state& operator=(const training_state&) = delete;

  /// Makes `closing_request`s until `take` says to go on, if the thread may block.
  std::function<void()> close_step;

  /// Gives the user their state back, if that is due, and opens the next step, or slices that are left. Null
  /// at the end.
  [[nodiscard]] training_step* open_step();
  [[nodiscard]] bool has_open_step() const noexcept { return is_open_; }
  [[nodiscard]] bool is_admitted() const noexcept { return trainer_ >= 0; }
  /// Whether the open step has only slices that another trainer has left.
  [[nodiscard]] bool is_repeating() const noexcept { return seal_.has_value(); }

  /// For a call of `next` that has no step to apply.
  void begin();
  /// For one that has. Throws, and leaves the step open, if a slice has not been reported.
  void finish_step();

  /// The gradients are lent to these until they are answered.
  [[nodiscard]] message<proto::TakeStep> closing_request();
  [[nodiscard]] message<proto::TakeStep> applying_request();
  /// What a call of `next` that has no step to apply must ask first, if anything.
  [[nodiscard]] std::optional<message<proto::TakeStep>> entering_request();
  /// Whether the last answer has asked for the user's state. The request makes it.
  [[nodiscard]] bool is_asked_for_state() const noexcept { return is_asked_for_state_; }
  [[nodiscard]] message<proto::TakeStep> state_request() const;
  [[nodiscard]] turn take(const message<proto::StepTaken>& taken);

  [[nodiscard]] const std::set<std::uint64_t>& known_trainers() const noexcept { return known_trainers_; }
  /// The newcomers that this run has admitted since the last call.
  [[nodiscard]] std::vector<std::uint64_t> take_admitted() { return std::exchange(admitted_, {}); }
  /// Makes the next step end in a meeting that admits them, unless they have been trainers here.
  void expect(std::span<const std::uint64_t> nodes);

  void interrupt() noexcept { is_interrupted_ = true; }
  [[nodiscard]] bool interrupted() const noexcept { return is_interrupted_; }
  /// A newcomer that waits counts as the next.
  [[nodiscard]] int trainer() const noexcept { return is_admitted() ? trainer_ : trainers_; }
  [[nodiscard]] int trainers() const noexcept { return trainers_ + (is_admitted() ? 0 : 1); }

  [[nodiscard]] std::vector<slice_plan> slices_for(std::int64_t step) const {
    return schedule_.slices_for(step, book_.slices_in(step));
  }

  /// This trainer's, in the step that was opened last.
  [[nodiscard]] std::int64_t samples_in_step() const;
  [[nodiscard]] int slices_in_step() const { return static_cast<int>(step_.slices_.size()); }

  [[nodiscard]] const setup& given() const noexcept { return setup_; }
  /// These two throw unless the run keeps the loop's weights.
  [[nodiscard]] std::span<const float> weights() const;
  [[nodiscard]] array_view weight(std::string_view parameter) const;
  [[nodiscard]] const std::vector<std::string>& unmatched() const noexcept { return unmatched_; }
  [[nodiscard]] push_builder& gradients() noexcept { return gradients_; }
  [[nodiscard]] const training_progress& progress() const noexcept { return progress_; }
  [[nodiscard]] const std::vector<saved_checkpoint>& checkpoints() const noexcept { return checkpoints_; }
  [[nodiscard]] const std::string& shared() const noexcept { return shared_; }

private:
  friend class slice;
  friend class slice_range;
  friend class training_step;

  /// What the first call of `next` for a step has fixed.
  struct seal {
    std::vector<group_settings> changes;
    std::optional<array> state;
    bool meets = false;
    std::vector<std::uint64_t> expected;
    std::optional<proto::Outcome> outcome;  // Without sync: that of the trainer's own slices.
  };

  void take(const proto::Assignment& part);
  void restart(const message<proto::StepTaken>& taken);
  void start_gradients(std::int64_t step);
  void check_has_weights() const;
  void add_slices(const std::vector<int>& indices);
  /// Returns whether the step has got slices to compute.
  bool draw_after_loss(bool discards);
  [[nodiscard]] bool has_slice_at(std::ptrdiff_t position);
  [[nodiscard]] const step_sums& sums() const;
  [[nodiscard]] bool has_own_optimizer() const noexcept { return setup_.plan.catalog().returns_sums(); }
  /// Throws unless `parts` messages of that size fit into a step.
  void check_may_send(std::string_view what, std::size_t bytes, std::int64_t parts) const;
  [[nodiscard]] message<proto::TakeStep> request_from(exchange push);
  [[nodiscard]] bool is_sync() const noexcept { return mode_.is_sync(); }
  void announce_slice();
  void note(const proto::Outcome& outcome);
  void send_early(std::int64_t index, const array& buffer, int parameter);
  void adjust(group_settings changes);
  void share(std::string bytes);
  [[nodiscard]] std::optional<array> state_if_due(bool meets);

  setup setup_;
  schedule schedule_;
  consistency mode_;
  push_builder gradients_{setup_};
  std::optional<term_stream> terms_;  // If the weights are sharded.
  slice_book book_;
  training_progress progress_;
  training_step step_{*this};
  std::vector<saved_checkpoint> checkpoints_;
  std::vector<saved_checkpoint> unreported_;  // Until the next step is opened.
  std::string shared_;
  std::optional<array> stored_state_;  // For the user to load.
  std::optional<array> first_state_;   // What they had before step 0.
  bool has_begun_ = false;
  bool lacks_state_ = false;  // Its first weights may not be the first trainer's.
  bool is_asked_for_state_ = false;
  stream_positions positions_;
  std::vector<std::string> unmatched_;
  time_point state_due_;
  std::set<std::uint64_t> known_trainers_;  // It grows only at meetings, so all trainers agree on it.
  std::vector<std::uint64_t> admitted_;
  std::vector<std::uint64_t> expected_;

  // Of this generation.
  std::int64_t generation_ = 0;
  int trainer_ = -1;
  int trainers_ = 0;
  bool commits_steps_ = false;
  bool keeps_result_ = false;
  std::optional<piece_map> early_pieces_;  // If gradients leave early.
  std::int64_t replay_until_ = 0;
  std::int64_t watched_until_ = 0;
  std::int64_t meeting_ = 0;

  // Of the open step.
  bool is_open_ = false;
  bool is_closed_ = false;
  std::optional<std::int64_t> closed_in_;  // The generation in which the holders have got its sums.
  bool is_interrupted_ = false;
  bool is_discarded_ = false;  // After it was finished, so it opens again with all its slices.
  std::vector<int> streams_;
  std::int64_t draws_ = 0;
  std::int64_t unreported_slices_ = 0;
  std::optional<step_sums> sums_;
  std::int64_t announced_ = -1;
  std::vector<group_settings> changes_;
  std::string sharing_;
  bool has_news_to_share_ = false;  // The holders do not have those bytes.
  std::optional<seal> seal_;
};

}  // namespace troupe
