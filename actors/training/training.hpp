#pragma once

#include <troupe/actors/training/slice.hpp>
#include <troupe/kernels/operator_descriptor.hpp>
#include <troupe/runtime/node.hpp>

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace troupe {

/// A float32 array that is trained. Only the first trainer's values count, and they are copied.
struct parameter {
  std::string name;
  array_view initial;
};

enum class rate_schedule : std::uint8_t {
  constant,
  cosine,  ///< Falls from the rate towards 0 over the whole run.
};

struct optimizer_options {
  /// An optimizer operator: sgd, momentum, adagrad, adadelta, rmsprop, adam, adamw, or your own of the same
  /// shape.
  std::string type = "sgd";
  double rate = 0.01;
  rate_schedule schedule = rate_schedule::constant;
  std::vector<argument> settings;  ///< Its other attributes, such as `{"weight_decay", 0.1}`.
};

/// Every trainer must give the same.
struct training_options {
  std::int64_t samples = 0;
  std::int64_t batch = 0;  ///< Samples in a step, over all trainers. An epoch's last step takes what is left.
  std::int64_t epochs = 1;

  /// Into how many slices a batch is cut. The weights depend on this, and not on the number of trainers. 0
  /// means one for each trainer.
  std::int64_t slices = 0;

  std::uint64_t seed = 0;
  bool shuffle = true;
  optimizer_options optimizer;

  /// Whether an infinity or NaN in a gradient stops the run before it changes a weight. One in a loss always
  /// does.
  bool check_finite = true;

  /// Where each shard keeps and updates its weights. The default is its node's best device for the optimizer.
  std::string device;
};

/// The same on every trainer.
struct training_progress {
  std::int64_t steps = 0;  ///< Applied so far.
  std::int64_t total_steps = 0;
  std::int64_t steps_per_epoch = 0;
  double loss_sum = 0;  ///< Of the last step, over all its slices.
  double weight = 0;

  /// Whether the last step was the last of an epoch.
  [[nodiscard]] bool ended_epoch() const noexcept { return steps > 0 && steps % steps_per_epoch == 0; }
};

/// Gives the metrics of samples `[first, first + count)`, each summed over them.
using metrics_function = std::function<std::vector<double>(std::int64_t first, std::int64_t count)>;

/// One trainer's side of a synchronous run. Every member of the job makes one of these or calls `host_shard`.
///
///     troupe::training run{node, parameters, {.samples = 60000, .batch = 128, .epochs = 10, .slices = 8}};
///     while (auto step = run.next()) {
///       for (auto& slice : step->slices()) {
///         slice.report(my_backward(step->weights(), slice.samples(), slice.gradients()));
///       }
///     }
///
/// Use it from one thread or actor at a time, and not while one of its futures is pending. After an error
/// from `next` the run is over.
class training {
public:
  /// Returns when every member has arrived and this trainer has the first weights.
  training(node& home, const std::vector<parameter>& parameters, const training_options& options)
      : training{detail::block_on([&] { return start_async(home, parameters, options); })} {}

  [[nodiscard]] static future<training> start_async(node& home, const std::vector<parameter>& parameters,
                                                    const training_options& options);

  training(training&&) noexcept = default;
  training& operator=(training&&) = delete;
  ~training();

  /// Applies the step that was last returned, once all trainers have reported its slices, and returns the
  /// next, or null at the end. That pointer, and all that was reached through it, is valid until the next
  /// call.
  [[nodiscard]] training_step* next() {
    return detail::block_on([&] { return next_async(); });
  }
  [[nodiscard]] future<training_step*> next_async();

  /// The slices that this trainer will take in any step, for prefetching. Empty past the end.
  [[nodiscard]] std::vector<slice_plan> upcoming(std::int64_t step) const;

  /// Cuts `[0, samples)` into slices of `batch`, shares them among the trainers, and gives every trainer the
  /// sums of their metrics, with the same bits for any number of trainers. All call it between the same two
  /// steps.
  std::vector<double> evaluate(std::int64_t samples, std::int64_t batch, const metrics_function& metrics) {
    return detail::block_on([&] { return evaluate_async(samples, batch, metrics); });
  }

  /// Has called `metrics` when it returns.
  [[nodiscard]] future<std::vector<double>> evaluate_async(std::int64_t samples, std::int64_t batch,
                                                           const metrics_function& metrics);

  /// The weights after the steps applied so far. They stay readable after the loop.
  [[nodiscard]] std::span<const float> weights() const;
  [[nodiscard]] array_view weight(std::string_view parameter) const;

  [[nodiscard]] const training_progress& progress() const;

  /// This trainer's number, counted from 0 in order of rank, and how many there are.
  [[nodiscard]] int trainer() const;
  [[nodiscard]] int trainers() const;

private:
  struct client;
  explicit training(std::shared_ptr<client> started) : client_{std::move(started)} {}

  std::shared_ptr<client> client_;
};

/// Takes part in a run with a shard and no trainer, and returns when the run is over. If any member does
/// this, the trainers hold no shards.
[[nodiscard]] future<void> host_shard_async(node& home);
inline void host_shard(node& home) {
  detail::block_on([&] { return host_shard_async(home); });
}

}  // namespace troupe
