#pragma once

#include <troupe/actors/parameters/options.hpp>
#include <troupe/messages/array.hpp>

#include <cstdint>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace troupe {

class training_state;

/// Which samples one slice of one step has. It depends only on the run's options, the step and the index, and
/// not on the number of trainers or on which of them takes it.
struct slice_plan {
  std::int64_t index = 0;  ///< Within its step.
  std::int64_t epoch = 0;  ///< Counted from 0.
  std::uint64_t seed = 0;  ///< For anything random about these samples, such as dropout.
  std::vector<std::int64_t> samples;
};

/// One share of a step's batch. Write the *sum* of its samples' gradients into `gradients()`, then `report`.
class slice {
public:
  slice(slice&&) noexcept = default;
  slice& operator=(slice&&) noexcept = default;

  [[nodiscard]] std::int64_t index() const noexcept { return plan_.index; }
  [[nodiscard]] std::int64_t epoch() const noexcept { return plan_.epoch; }
  [[nodiscard]] std::uint64_t seed() const noexcept { return plan_.seed; }

  /// Never empty.
  [[nodiscard]] std::span<const std::int64_t> samples() const noexcept { return plan_.samples; }

  /// All parameters' gradients, laid out like the weights. They start as zeros, and are valid until `report`.
  [[nodiscard]] std::span<float> gradients();

  /// One parameter's part of them, in its shape.
  [[nodiscard]] array_view gradient(std::string_view parameter);

  /// Adds to the gradients of a table's rows. It copies `gradients`, which has a row of float32 for each key.
  void add_rows(const std::string& table, std::span<const std::uint64_t> keys, const array_view& gradients);

  /// Call first to save the zeroing, if every gradient will be overwritten.
  void skip_zeroing();

  /// Says that this slice has no gradient for a parameter, whose part must be zeros. One that all slices of a
  /// step omit is left out of it: no decay, no momentum, and no step counted, as for a `grad` of None.
  void omit(std::string_view parameter);

  /// Hands the gradients over. The step's gradient and loss are the slices' sums divided by their total
  /// `weight`, which is the number of samples unless something else, such as tokens, counts. It may be 0.
  void report(double loss_sum, std::optional<double> weight = std::nullopt);

private:
  friend class training_state;
  slice(training_state& owner, slice_plan plan) : owner_{&owner}, plan_{std::move(plan)} {}

  void check_open() const;
  const array& buffer(bool zeroed);

  training_state* owner_;
  slice_plan plan_;
  std::optional<array> buffer_;
  std::set<int> omitted_;
  bool reported_ = false;
  int last_asked_ = -1;
};

/// This trainer's part in one step.
class training_step {
public:
  /// Counted from 0 over the whole run.
  [[nodiscard]] std::int64_t index() const noexcept { return index_; }

  /// Whether the run has gone back, and has been through this step before. Compute it as usual, but leave out
  /// what must not be repeated, such as logs. The same on every trainer.
  [[nodiscard]] bool is_replay() const noexcept { return is_replay_; }
  /// All parameters one after another, in the order that they were given.
  [[nodiscard]] std::span<const float> weights() const;
  [[nodiscard]] array_view weight(std::string_view parameter) const;

  /// May be empty. Reporting each before starting the next needs the least memory. One thread at a time.
  [[nodiscard]] std::span<slice> slices();

  /// Changes the settings of a group of optimizers for this step. The first trainer's changes count.
  void adjust(group_settings changes);

  /// Once this step is applied, `training::shared` has the first trainer's bytes on every trainer. It needs
  /// sync. Whatever must outlast a loss goes into `save_state` as well.
  void share(std::string bytes);

private:
  friend class training_state;
  explicit training_step(training_state& owner) : owner_{&owner} {}

  training_state* owner_;
  std::int64_t index_ = 0;
  bool is_replay_ = false;
  std::vector<slice> slices_;
};

}  // namespace troupe
