#pragma once

// Which shard a client turns to for each piece.

#include <troupe/actors/parameters/placement/piece_map.hpp>

#include <cstdint>
#include <vector>

namespace troupe {

/// One message of a request.
struct route {
  int shard;
  bool is_relayed = false;  ///< The shard passes it on to the pieces' owners (relay.hpp).
  std::vector<int> pushed;  ///< Dense pieces, rising.
  std::vector<int> pulled;
  int relayed_pulls = 0;  ///< The shard's pieces that are pulled through relays instead.
};

struct routes {
  std::vector<route> direct;  ///< One for each shard.
  /// For a request that all trainers of the host make: one for each shard, and then those through relays.
  std::vector<route> shared;
  std::vector<int> pushed_buckets;  ///< These two have each bucket's shard.
  std::vector<int> pulled_buckets;

  /// For a client on that node.
  [[nodiscard]] static routes of(std::uint64_t node, const proto::Service& service, const piece_map& pieces);
};

/// Null if the node is alone on its host, or the run has no other host.
[[nodiscard]] const proto::Service::Host* shared_host_of(std::uint64_t node, const proto::Service& service);

}  // namespace troupe
