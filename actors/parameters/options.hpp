#pragma once

// How shards update what they hold. `parameter_client` and `training` share these.

#include <troupe/kernels/operator_descriptor.hpp>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace troupe {

/// How the rate moves after the warm-up.
enum class rate_schedule : std::uint8_t {
  constant,
  cosine,  ///< Falls to 0 along half a cosine in `period` steps.
  linear,  ///< Falls to 0 along a line in `period` steps.
  step,    ///< Is multiplied by `factor` every `period` steps.
};

struct optimizer_options {
  /// An optimizer operator: sgd, momentum, adagrad, adadelta, rmsprop, adam, adamw, or your own of the same
  /// shape. A table may also have rowwise_adagrad, whose state is one float a row.
  std::string type = "sgd";
  std::optional<double> rate;  ///< By default 0.001 for adam and adamw, 1 for adadelta, and else 0.01.
  rate_schedule schedule = rate_schedule::constant;
  std::int64_t warm_up = 0;  ///< The first steps, in which the rate rises along a line.
  std::int64_t period = 0;   ///< In a `training`, 0 means the rest of the run for `cosine` and `linear`.
  double factor = 0.1;
  std::vector<argument> settings;  ///< Its other attributes, such as `{"weight_decay", 0.1}`.
  std::string group;               ///< What `group_settings` call it.
};

/// For one step, these replace the settings of every optimizer in a group. "rate" is one of them.
struct group_settings {
  std::string group;
  std::vector<argument> settings;
};

/// Rows of float32 by 64-bit key. A row takes memory from its first gradient on.
struct table_options {
  std::string name;
  std::int64_t width = 0;

  /// A row's first values are uniform within `bound` of 0, and depend only on `seed` and its key.
  std::uint64_t seed = 0;
  float bound = 0.05F;

  /// The default is the run's in a `training`, and otherwise SGD at 0.01.
  std::optional<optimizer_options> optimizer;

  /// The most bytes that rows and their state may take on one shard, not counting replicas. 0 means no limit.
  std::int64_t memory_limit = 0;

  /// A key gets its row in the update that is its `admit_after`-th. Its earlier gradients are dropped.
  std::int64_t admit_after = 1;

  /// A row is removed once this many updates in a row have had no gradient for it. 0 means never.
  std::int64_t evict_after = 0;

  /// The most rows, from 64 up. The keys fall into 64 groups by hash, and each keeps its share of this
  /// number: those that were updated last. 0 means no limit.
  std::int64_t max_rows = 0;
};

/// How long a push waits for those of the other trainers.
class consistency {
public:
  /// The trainers' n-th pushes make one update.
  [[nodiscard]] static consistency sync() { return {}; }

  /// Each push is an update. A trainer's n-th returns when all have made n - `lag`.
  [[nodiscard]] static consistency stale(std::int64_t lag);

  /// Each push is an update, and waits for nobody.
  [[nodiscard]] static consistency async();

  /// Reads "sync", "stale:N" or "async".
  [[nodiscard]] static consistency parse(std::string_view text);

  [[nodiscard]] bool is_sync() const noexcept { return !lag_; }

  /// How many pushes a trainer may be ahead of the slowest when its push returns.
  [[nodiscard]] std::int64_t lag() const noexcept { return lag_.value_or(0); }

  bool operator==(const consistency&) const = default;

private:
  std::optional<std::int64_t> lag_;
};

/// The reverse of `consistency::parse`.
[[nodiscard]] std::string to_string(const consistency& mode);

/// What an infinity or a NaN in a gradient does.
enum class non_finite : std::uint8_t {
  error,   ///< Nothing changes, and the error names the trainer and the parameter.
  skip,    ///< Nothing changes, and the outcome says so.
  ignore,  ///< Nobody looks.
};

}  // namespace troupe
