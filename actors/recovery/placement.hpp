#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace troupe {

/// Which node keeps the copy of each shard's snapshots. `hosts` has each node's host, and the first `shards`
/// of them hold the shards. A node on another host comes first, then one that holds a shard, then one with
/// fewer copies. Nothing if there is one node.
[[nodiscard]] std::vector<std::optional<std::size_t>> choose_backups(std::span<const std::string> hosts,
                                                                     std::size_t shards);

}  // namespace troupe
