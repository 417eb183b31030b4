#pragma once

#include <troupe/actors/parameters/client/shard_set.hpp>
#include <troupe/actors/parameters/parameter_client.hpp>

namespace troupe {

struct found_shards {
  std::shared_ptr<shard_set> shards;
  std::optional<error> missing;  ///< Why one that the options list is not among them: it is lost.
};

/// Links to the shards that `options` list, and waits until each of their nodes serves parameters. Throws if
/// the options contradict each other. Needs the node's loop lock.
[[nodiscard]] future<found_shards> find_shards(node& home, const client_options& options);

/// While a run's shard is offered, clients that only pull find it, unless the node serves parameters or has
/// an older run. Both need the node's loop lock.
void offer_to_readers(node& home, const shard_actor& shard);
void withdraw_from_readers(node& home, const shard_actor& shard);

/// The rank of each trainer. Empty if the options say otherwise than the default, or the shards may be in
/// another job.
[[nodiscard]] std::vector<int> default_trainer_ranks(const node& home, const client_options& options);

}  // namespace troupe
