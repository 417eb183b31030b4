#pragma once

#include <troupe/actors/checkpoints/options.hpp>
#include <troupe/actors/parameters/options.hpp>
#include <troupe/actors/training/slice.hpp>
#include <troupe/runtime/node.hpp>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace troupe {

/// First values that are made only when the shards ask for them, so that a model need never be whole.
struct deferred_values {
  array_spec spec;
  /// Gives an array of that shape, of any float type. It runs on another thread before the run starts, on the
  /// first trainer, one parameter at a time. It may be called again, and must give the same values.
  std::function<array()> make;
};

/// An array that is trained: float32, or float16 or bfloat16 over float32 masters on the shards. Only the
/// first trainer's values count.
struct parameter {
  std::string name;
  array_view initial;  ///< Its memory must last until the run starts, which copies it.
  std::optional<optimizer_options> optimizer;  ///< In place of the run's.
  std::optional<deferred_values> deferred;     ///< In place of `initial`. It needs `shard_weights`.
};

/// Every trainer must give the same, apart from the devices and the stream.
struct training_options {
  /// 0 means streams with no length, which need `steps`. A slice's `samples` then only say how many to read.
  std::int64_t samples = 0;
  std::int64_t batch = 0;  ///< Samples in a step, over all trainers. An epoch's last step takes what is left.
  std::int64_t epochs = 1;
  std::int64_t steps = 0;  ///< In place of `epochs`.

  /// Into how many slices a batch is cut. The weights depend on this, and not on the number of trainers. 0
  /// means one for each trainer.
  std::int64_t slices = 0;

  std::uint64_t seed = 0;
  bool shuffle = true;
  bool drop_last = false;  ///< Leaves out an epoch's last step if that would be short.
  optimizer_options optimizer;
  /// The loop keeps the weights and updates them itself, from each step's `sums`, and they are a part of its
  /// state. It needs `save_state`, sync and the blocking `next`, and has no `clip_norm`. Its tables stay on
  /// the shards, which have updated them when the sums come.
  bool own_optimizer = false;
  std::vector<table_options> tables;

  /// Unless it is sync, each trainer's slices of a step are an update of their own, and the trainers meet
  /// only at the end of an epoch and at a checkpoint.
  troupe::consistency consistency;

  /// A gradient whose norm, over all parameters and rows, is above this is scaled down to it. Infinity only
  /// measures.
  std::optional<double> clip_norm;

  /// The loss is checked even with `ignore`.
  troupe::non_finite non_finite = non_finite::error;

  /// Where this node's shard keeps and updates its weights. The default is the node's best device for the
  /// optimizer. If that is a GPU and the name has no number, it is the one of `arrays_on`. Nodes that only
  /// host a shard take the first trainer's name, without its number if the trainers' numbers differ.
  std::string shard_device;

  /// A device of this node, such as "gpu", in whose memory the loop has its weights and gradients. The
  /// default is the host. On a GPU, `report` and `next` wait for `stream`, which is as in `view_options`.
  std::string arrays_on;
  std::uint64_t stream = 1;

  /// In the weights and the gradients, each parameter starts a multiple of this many bytes after the first.
  /// It is a power of two from 4 to 4,096, and counts half for 16-bit values. The gaps are zeros; leave them
  /// so.
  std::int64_t alignment = 4;

  /// The run resumes if the folder has a checkpoint. It saves one at its end, and every so many steps. 0
  /// means after every epoch, or every 1,000 steps of streams.
  checkpoint_options checkpoints;
  std::int64_t checkpoint_every = 0;

  /// Unless it resumes, the run takes from there each parameter and table that has the same name and shape.
  warm_start start_from;

  /// Your own state, for checkpoints and for trainers that join. `next` calls the first before the first
  /// step, and before it applies a step that may be kept. A trainer that resumes, joins or goes back to a
  /// checkpoint gets the first trainer's bytes in the second. Under `next_async` the second may not block.
  std::function<std::string()> save_state;
  std::function<void(std::string_view)> load_state;

  /// For a large state: the blocking `next` saves it only on the one trainer whose state is needed, when the
  /// step has been applied. A run that must stop at once then writes no checkpoint, and one that has no
  /// checkpoint cannot start afresh with the same trainers. `own_optimizer` implies it.
  bool state_on_demand = false;

  /// With fewer trainers than this, the run waits for more. With 0 it ends when the last has gone.
  int min_trainers = 0;

  /// How many nodes hold each piece of the weights and their optimizer state. The run goes on from memory
  /// while one of them lives.
  int copies = 2;

  /// No trainer holds the whole model. The loop calls `pull` for the weights that it needs, and `slice::done`
  /// for each gradient. The bits are the same. It needs sync and the shards' optimizers.
  bool shard_weights = false;

  /// Of the slices' gradients and of all their sums. bfloat16 halves the bytes that travel. Each addition in
  /// the fixed tree is then rounded, so the bits still do not depend on the number of trainers.
  element_type gradient_type = element_type::float32;
};

/// The same on every trainer, except that without sync the last step is this trainer's own part of it.
struct training_progress {
  std::int64_t steps = 0;  ///< Applied so far.
  std::int64_t total_steps = 0;
  std::int64_t steps_per_epoch = 0;
  std::int64_t slices = 0;

  double loss_sum = 0;  ///< Of the last step, over all its slices.
  double weight = 0;
  std::optional<double> norm;  ///< Of its gradient before clipping, if there is a `clip_norm`.
  bool skipped = false;        ///< Whether it was not finite, and so changed nothing.

  /// Whether the last step was the last of an epoch.
  [[nodiscard]] bool ended_epoch() const noexcept { return steps > 0 && steps % steps_per_epoch == 0; }
};

/// A save that has ended.
struct saved_checkpoint {
  std::int64_t step;
  result<std::filesystem::path> path;  ///< Its own folder, or why it failed. The run goes on either way.
};

/// Gives the metrics of samples `[first, first + count)`, each summed over them.
using metrics_function = std::function<std::vector<double>(std::int64_t first, std::int64_t count)>;

/// One trainer's side of a run. Every member of the job makes one of these or calls `host_shard`.
///
///     troupe::training run{node, parameters, {.samples = 60000, .batch = 128, .epochs = 10, .slices = 8}};
///     while (auto step = run.next()) {
///       for (auto& slice : step->slices()) {
///         slice.report(my_backward(step->weights(), slice.samples(), slice.gradients()));
///       }
///     }
///
/// Use it from one thread or actor at a time, and not while one of its futures is pending. When a trainer
/// is lost, its slices come to the others in the same loop (docs/recovery.md). After an error from `next` the
/// run is over.
///
/// While a run lasts, SIGTERM takes effect only when this node has handed its part to the others. So does
/// the first SIGINT, if the run has checkpoints.
class training {
public:
  /// Returns when every member has arrived and this trainer has the first weights. A process that joins a run
  /// under way returns at once, and gets the weights, the step and its slices in its first call of `next`.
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
  [[nodiscard]] training_step* next();
  [[nodiscard]] future<training_step*> next_async();

  /// The slices that this trainer will take in any step, unless the shares change. For prefetching. Empty
  /// past the end.
  [[nodiscard]] std::vector<slice_plan> upcoming(std::int64_t step) const;

  /// Cuts `[0, samples)` into slices of `batch`, shares them among the trainers, and gives every trainer the
  /// sums of their metrics, with the same bits for any number of trainers. All call it between the same two
  /// steps. If a member is lost, each computes all slices itself.
  std::vector<double> evaluate(std::int64_t samples, std::int64_t batch, const metrics_function& metrics);
  /// Has called `metrics` when it returns. If a member is lost it fails with `errc::lost_peer`; call it
  /// again.
  [[nodiscard]] future<std::vector<double>> evaluate_async(std::int64_t samples, std::int64_t batch,
                                                           const metrics_function& metrics);

  /// The weights after the steps applied so far. They stay readable after the loop. The first needs float32
  /// on the host.
  [[nodiscard]] std::span<const float> weights() const;
  [[nodiscard]] array_view weight(std::string_view parameter) const;

  /// With `shard_weights`, in place of those two: these parameters' weights after the steps applied so far,
  /// on `arrays_on`. Drop the arrays to free their memory. Neighbours share it, and travel best together. It
  /// works after the loop too. Several may be under way while slices are computed, but none during `next`.
  [[nodiscard]] std::vector<array> pull(const std::vector<std::string>& parameters) {
    return detail::block_on([&] { return pull_async(parameters); });
  }
  [[nodiscard]] future<std::vector<array>> pull_async(const std::vector<std::string>& parameters);

  /// A matrix with a table's row for each key. It works after the loop too.
  [[nodiscard]] array rows(const std::string& table, key_span keys) {
    return detail::block_on([&] { return rows_async(table, keys); });
  }
  [[nodiscard]] future<array> rows_async(const std::string& table, key_span keys);

  /// The same from several tables, in one message to each shard. A step's rows do not change while it has
  /// slices, so the next slice's can be fetched while this one is computed and reported.
  [[nodiscard]] std::vector<array> rows(const std::vector<row_request>& requests) {
    return detail::block_on([&] { return rows_async(requests); });
  }
  [[nodiscard]] future<std::vector<array>> rows_async(const std::vector<row_request>& requests);

  /// The keys that have rows, rising.
  [[nodiscard]] array keys(const std::string& table) {
    return detail::block_on([&] { return keys_async(table); });
  }
  [[nodiscard]] future<array> keys_async(const std::string& table);

  /// Whether `rows` or `pull` has given zeros, `evaluate` NaNs or the step no sums, since the last call of
  /// `next`, because the run is going back to a checkpoint. Finish the step as usual: it is discarded, and
  /// comes again.
  [[nodiscard]] bool interrupted() const;

  [[nodiscard]] const training_progress& progress() const;

  /// What the first trainer gave to `share` in the step that `next` has just applied. Empty if it has applied
  /// none.
  [[nodiscard]] const std::string& shared() const;

  /// What `start_from` has left out or lacks, a sentence each.
  [[nodiscard]] const std::vector<std::string>& unmatched() const;

  /// On the first trainer, the saves that the last call of `next` has learnt of.
  [[nodiscard]] const std::vector<saved_checkpoint>& checkpoints() const;

  /// This trainer's number, counted from 0 in order of rank, and how many there are. `next` may change both.
  [[nodiscard]] int trainer() const;
  [[nodiscard]] int trainers() const;

private:
  friend struct training_access;
  struct client;

  /// `evaluate_async`, but an exception from `metrics` passes as it is.
  [[nodiscard]] future<std::vector<double>> start_evaluation(std::int64_t samples, std::int64_t batch,
                                                             const metrics_function& metrics);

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
