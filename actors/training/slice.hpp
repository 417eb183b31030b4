#pragma once

#include <troupe/actors/parameters/keys.hpp>
#include <troupe/actors/parameters/options.hpp>
#include <troupe/messages/array.hpp>

#include <cstdint>
#include <iterator>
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

  /// Where this slice's stream is: the bytes that were last given to `move_to` for this index in a step that
  /// counts, on whichever trainer. Empty at first.
  [[nodiscard]] const std::string& position() const;
  /// Says where the stream is after these samples. The position commits with the step. It needs sync.
  void move_to(std::string position);

  /// Replaces a parameter's weights on the shards, before this step's update. Call it before `done`. It needs
  /// sync, and slices that overwrite the same parameter must give the same values.
  void overwrite(std::string_view parameter, const array_view& values);

  /// All parameters' gradients, laid out like the weights. They start as zeros, and are valid until `report`.
  /// It needs float32, and weights that are not sharded.
  [[nodiscard]] std::span<float> gradients();

  /// One parameter's part of them, in its shape. With sharded weights it is valid until `done`.
  [[nodiscard]] array_view gradient(std::string_view parameter);

  /// Adds to the gradients of a table's rows. It copies `gradients`, which has a row of float32 for each key.
  void add_rows(const std::string& table, key_span keys, const array_view& gradients);

  /// After this step's update the keys have these rows, with new optimizer state, or have none. Later slices
  /// and later calls count over earlier ones.
  void load_rows(const std::string& table, key_span keys, const array_view& values);
  void remove_rows(const std::string& table, key_span keys);

  /// Call first to save the zeroing, if every gradient will be overwritten.
  void skip_zeroing();

  /// Says that this slice has no gradient for a parameter, whose part must be zeros. One that all slices of a
  /// step omit is left out of it: no decay, no momentum, and no step counted, as for a `grad` of None.
  void omit(std::string_view parameter);

  /// Says that this slice's gradient of a parameter is final, and will not be written again. It may then
  /// leave for its shard while the backward pass goes on. That changes no bit.
  void done(std::string_view parameter);
  /// The same for a gradient in the caller's memory, which is free again when this returns.
  void done(std::string_view parameter, const array_view& gradient);
  /// Whether `done` is of any use: the weights are sharded, or this is the trainer's last slice, on the host,
  /// and a network lies before a shard.
  [[nodiscard]] bool leaves_early() const;

  /// Hands the gradients over. The step's gradient and loss are the slices' sums divided by their total
  /// `weight`, which is the number of samples unless something else, such as tokens, counts. It may be 0.
  void report(double loss_sum, std::optional<double> weight = std::nullopt);

private:
  friend class training_state;
  friend struct training_access;
  slice(training_state& owner, slice_plan plan) : owner_{&owner}, plan_{std::move(plan)} {}

  void check_open() const;
  /// `add_rows` with no copy.
  void take_rows(const std::string& table, key_span keys, array gradients);
  const array& buffer();
  [[nodiscard]] bool is_sharded() const;
  [[nodiscard]] array gradient_of(std::string_view parameter);

  training_state* owner_;
  slice_plan plan_;
  std::optional<array> buffer_;
  std::set<int> omitted_;
  bool reported_ = false;
  bool zeroes_ = true;
  int last_asked_ = -1;
};

/// A trainer's slices of a step. A loop that reports each before it takes the next also gets those that a
/// lost trainer has left: at the end of the range, the comparison waits until the step needs no more. Any
/// other use sees a plain span.
class slice_range : public std::span<slice> {
public:
  class iterator {
  public:
    using iterator_category = std::random_access_iterator_tag;
    using value_type = slice;
    using difference_type = std::ptrdiff_t;

    iterator() = default;
    iterator(std::vector<slice>& all, difference_type at, training_state* ends)
        : all_{&all}, at_{at}, ends_{ends} {}

    [[nodiscard]] slice& operator*() const { return (*all_)[at_]; }
    [[nodiscard]] slice* operator->() const { return &**this; }
    [[nodiscard]] slice& operator[](difference_type offset) const { return (*all_)[at_ + offset]; }
    iterator& operator+=(difference_type offset) { return *this = {*all_, at_ + offset, nullptr}; }
    iterator& operator-=(difference_type offset) { return *this += -offset; }
    iterator& operator++() { return *this += 1; }
    iterator& operator--() { return *this -= 1; }
    iterator operator++(int) { return std::exchange(*this, *this + 1); }
    iterator operator--(int) { return std::exchange(*this, *this - 1); }
    [[nodiscard]] friend iterator operator+(iterator from, difference_type offset) { return from += offset; }
    [[nodiscard]] friend iterator operator+(difference_type offset, iterator from) { return from += offset; }
    [[nodiscard]] friend iterator operator-(iterator from, difference_type offset) { return from -= offset; }
    [[nodiscard]] difference_type operator-(const iterator& other) const { return at_ - other.at_; }
    [[nodiscard]] auto operator<=>(const iterator& other) const { return at_ <=> other.at_; }
    [[nodiscard]] bool operator==(const iterator& other) const;

  private:
    std::vector<slice>* all_ = nullptr;
    difference_type at_ = 0;
    training_state* ends_ = nullptr;  // Set in the end of the range, which may move.
  };

  slice_range(std::vector<slice>& now, training_state& owner)
      : std::span<slice>{now}, all_{&now}, owner_{&owner} {}

  [[nodiscard]] iterator begin() const { return {*all_, 0, nullptr}; }
  [[nodiscard]] iterator end() const { return {*all_, std::ssize(*this), owner_}; }

private:
  std::vector<slice>* all_;
  training_state* owner_;
};

/// The sums over all slices of a step, for a loop that has its own optimizer. Every trainer gets the same
/// bits.
struct step_sums {
  /// Laid out like a slice's. Divide them by `weight` for the mean. The loop may change them.
  array gradients;
  double loss_sum = 0;
  double weight = 0;
  std::vector<int> omitted;  ///< The numbers of the parameters that every slice has omitted.
  /// The first parameter whose sum has an infinity or a NaN, unless the option `non_finite` is `ignore`. It
  /// is for the loop to stop, or to skip the update.
  std::optional<int> non_finite;
  /// Under `non_finite::skip`: the gradient of a table's row was not finite. The tables stay out of such a
  /// step, and of one whose loss or sums are not finite.
  bool has_non_finite_rows = false;
};

/// This trainer's part in one step.
class training_step {
public:
  /// Counted from 0 over the whole run.
  [[nodiscard]] std::int64_t index() const noexcept { return index_; }

  /// Whether this step has come before: the run has gone back to a checkpoint, or these are slices that a
  /// lost trainer has left to a loop which could not take them in `slices`. Compute them as usual, but leave
  /// out what must not be repeated, such as logs.
  [[nodiscard]] bool is_replay() const noexcept { return is_replay_; }
  /// All parameters one after another, in the order that they were given.
  [[nodiscard]] std::span<const float> weights() const;
  [[nodiscard]] array_view weight(std::string_view parameter) const;

  /// May be empty. Reporting each before starting the next needs the least memory. One thread at a time.
  [[nodiscard]] slice_range slices();

  /// With `own_optimizer`, once a loop over `slices` has reached their end. That may hand a slice out again,
  /// if a trainer was lost. These are valid until `next`.
  [[nodiscard]] const step_sums& sums() const;
  [[nodiscard]] array_view sum(std::string_view parameter) const;
  /// As `slice::position`, of any slice. With the sums, it is that after this step.
  [[nodiscard]] const std::string& position(int slice) const;

  /// Changes the settings of a group of optimizers for this step. The first trainer's changes count.
  void adjust(group_settings changes);

  /// Once this step is applied, `training::shared` has the first trainer's bytes on every trainer. It needs
  /// sync. Bytes that are given before the slices end outlive that trainer, as its gradients do.
  void share(std::string bytes);
  /// Once the slices have ended, on any trainer that may have to save its state for the first: the bytes that
  /// the first has shared so far.
  [[nodiscard]] const std::string& shared() const;

private:
  friend class slice;
  friend class training_state;
  explicit training_step(training_state& owner) : owner_{&owner} {}

  training_state* owner_;
  std::int64_t index_ = 0;
  bool is_replay_ = false;
  std::vector<slice> slices_;
};

}  // namespace troupe
