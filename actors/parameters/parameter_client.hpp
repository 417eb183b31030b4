#pragma once

// Parameters that live on shards, for loops that push and pull by hand. docs/parameters.md is the guide.

#include <troupe/actors/checkpoints/options.hpp>
#include <troupe/actors/parameters/keys.hpp>
#include <troupe/actors/parameters/options.hpp>
#include <troupe/messages/array.hpp>
#include <troupe/runtime/node.hpp>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace troupe {

/// Starts this node's shard, which lives as long as the node. The future is ready when every trainer has come
/// and left, and no client remains.
future<void> serve_parameters_async(node& home);
inline void serve_parameters(node& home) {
  detail::block_on([&] { return serve_parameters_async(home); });
}

struct client_options {
  /// The shards, in the same order for every client: either nodes of any job that has the same secret, or
  /// ranks of this one. The default is all ranks.
  std::vector<std::string> addresses;
  std::vector<int> ranks;

  /// This client's number, and how many push. By default the trainers are the ranks that `ranks` leaves out
  /// if this is one of them, and otherwise all ranks.
  std::optional<int> trainer;
  std::optional<int> trainers;

  /// It is no trainer, and nobody waits for it. On nodes that serve no parameters it reads those of their
  /// oldest training run.
  bool pull_only = false;

  /// If set, `begin_init` asks it whether this client may initialise.
  std::function<bool()> selector;

  /// A device of this node, such as "gpu", in whose memory pulls give their arrays. The default is the host.
  std::string arrays_on;
};

struct service_options {
  troupe::consistency consistency;

  /// A gradient whose norm, over all that an update has, is above this is scaled down to it. Infinity only
  /// measures.
  std::optional<double> clip_norm;

  troupe::non_finite non_finite = non_finite::error;

  /// Where each shard keeps its parameters. The default is its node's best device for the optimizers.
  std::string shard_device;

  /// If the folder has a checkpoint, its values replace those that were given. If none were given, or it is a
  /// training run's, the service is read-only, and has all that the checkpoint has. That may also be named
  /// itself, or be an export.
  checkpoint_options checkpoints;

  /// How many shards hold each piece. The default is 2 if the shards are linked members of one job, and
  /// else 1. While a copy of each piece lives, calls go on through the loss of shards, and no answered push
  /// is lost.
  std::optional<int> copies;
};

/// It has the parameter's type and size, and may be on a GPU. For a table it has a row of float32 for each of
/// `keys`.
struct gradient {
  std::string name;
  array_view values;
  key_span keys;
};

struct push_options {
  /// An update divides the sum of a parameter's gradients by the sum of their pushes' weights.
  double weight = 1;

  std::vector<group_settings> settings;

  /// The default is `last_push()` + 1. A push with an earlier one's id changes nothing, and gets its outcome.
  std::optional<std::int64_t> id;
};

struct push_outcome {
  double weight = 0;           ///< Of all pushes in the update.
  std::optional<double> norm;  ///< Before clipping, if there is a `clip_norm`.
  bool skipped = false;
};

struct pulled {
  array values;
  std::int64_t version = 0;  ///< How many updates the parameter or the table has had.
};

struct round_trip {
  push_outcome outcome;
  std::vector<pulled> parameters;
};

/// Where a service started.
struct starting_point {
  std::int64_t step = 0;  ///< The pushes that the client who saved the checkpoint had made.
  std::string state;
  std::int64_t version = 0;  ///< The highest of any parameter or table.
};

/// A way to the parameters on some shards. Use it from one thread or actor at a time. Its calls take effect
/// in order, each is one message to each shard, and one that is refused changes nothing. The `_async` forms
/// have copied what they need when they return. Destroying it is leaving.
class parameter_client {
public:
  explicit parameter_client(node& home, const client_options& options = {})
      : parameter_client{detail::block_on([&] { return connect_async(home, options); })} {}
  [[nodiscard]] static future<parameter_client> connect_async(node& home, const client_options& options = {});

  parameter_client(parameter_client&&) noexcept = default;
  parameter_client& operator=(parameter_client&&) = delete;
  ~parameter_client();

  /// True for one client, which then calls `init` and `finish_init`. The others wait until it has, and get
  /// false; if it is lost, one of them gets true. One whose selector says no gets false at once.
  [[nodiscard]] bool begin_init();
  [[nodiscard]] future<bool> begin_init_async();

  /// Copies the values. The default optimizer is SGD at 0.01. Integers take none: pushes are added to them.
  void init(const std::string& name, const array_view& values,
            const std::optional<optimizer_options>& optimizer = {});
  void init(const table_options& table);

  void finish_init(const service_options& options = {}) {
    detail::block_on([&] { return finish_init_async(options); });
  }
  [[nodiscard]] future<void> finish_init_async(const service_options& options = {});

  /// Returns when the update is applied and the consistency allows. An error before the initialisation has
  /// ended.
  push_outcome push(const std::vector<gradient>& gradients, const push_options& options = {}) {
    return push_pull(gradients, {}, options).outcome;
  }
  [[nodiscard]] future<push_outcome> push_async(const std::vector<gradient>& gradients,
                                                const push_options& options = {});

  /// In the order asked. Waits for the initialisation to end.
  [[nodiscard]] std::vector<pulled> pull(const std::vector<std::string>& names) {
    return detail::block_on([&] { return pull_async(names); });
  }
  [[nodiscard]] future<std::vector<pulled>> pull_async(const std::vector<std::string>& names);

  /// A matrix with a row for each key.
  [[nodiscard]] pulled pull_rows(const std::string& table, key_span keys) {
    return detail::block_on([&] { return pull_rows_async(table, keys); });
  }
  [[nodiscard]] future<pulled> pull_rows_async(const std::string& table, key_span keys);

  /// The same from several tables.
  [[nodiscard]] std::vector<pulled> pull_rows(const std::vector<row_request>& requests) {
    return detail::block_on([&] { return pull_rows_async(requests); });
  }
  [[nodiscard]] future<std::vector<pulled>> pull_rows_async(const std::vector<row_request>& requests);

  /// The keys that have rows, rising.
  [[nodiscard]] array keys(const std::string& table) {
    return detail::block_on([&] { return keys_async(table); });
  }
  [[nodiscard]] future<array> keys_async(const std::string& table);

  /// Gives the keys these rows, with new optimizer state, or takes their rows away. Each is a push with no
  /// weight.
  void load_rows(const std::string& table, key_span keys, const array_view& values) {
    detail::block_on([&] { return load_rows_async(table, keys, values); });
  }
  [[nodiscard]] future<void> load_rows_async(const std::string& table, key_span keys,
                                             const array_view& values);
  void remove_rows(const std::string& table, key_span keys) {
    detail::block_on([&] { return remove_rows_async(table, keys); });
  }
  [[nodiscard]] future<void> remove_rows_async(const std::string& table, key_span keys);

  /// A push, and then a pull. If they name the same parameters, the optimizer's pass writes the answer too.
  [[nodiscard]] round_trip push_pull(const std::vector<gradient>& gradients,
                                     const std::vector<std::string>& names, const push_options& options = {});
  [[nodiscard]] future<round_trip> push_pull_async(const std::vector<gradient>& gradients,
                                                   const std::vector<std::string>& names,
                                                   const push_options& options = {});

  /// Zeros that shards on this host read in place, which saves a blocking push of 1 MiB or more its copy.
  /// They are yours again when the push returns, however it ends.
  [[nodiscard]] array allocate(const array_spec& spec) const;

  /// The id of this trainer's newest push, or 0.
  [[nodiscard]] std::int64_t last_push() const;

  /// This trainer has no more to push, and nobody waits for it any longer. It may still pull.
  void leave();

  /// For any trainer of a service with a folder for checkpoints: saves what its last push left, with
  /// `state`, and gives the checkpoint's own folder. Others can push meanwhile. After `leave` it waits
  /// until all trainers have left, and saves the final values.
  std::filesystem::path save(const std::string& state = {}) {
    return detail::block_on([&] { return save_async(state); });
  }
  [[nodiscard]] future<std::filesystem::path> save_async(const std::string& state = {});

  /// Turns a read-only service to its folder's newest checkpoint, and gives the step that it serves. That
  /// costs one listing of the folder if there is nothing new. Pulls go on meanwhile.
  std::int64_t refresh() {
    return detail::block_on([&] { return refresh_async(); });
  }
  [[nodiscard]] future<std::int64_t> refresh_async();

  /// Waits for the initialisation to end.
  [[nodiscard]] starting_point origin() {
    return detail::block_on([&] { return origin_async(); });
  }
  [[nodiscard]] future<starting_point> origin_async();

private:
  class session;
  [[nodiscard]] future<bool> stand();
  [[nodiscard]] future<void> edit_rows(const std::string& table, key_span keys,
                                       std::optional<array_view> values);
  explicit parameter_client(std::shared_ptr<session> opened) : session_{std::move(opened)} {}

  [[nodiscard]] session& own() const;

  std::shared_ptr<session> session_;
};

}  // namespace troupe
