#include <troupe/actors/recovery/placement.hpp>

#include <tuple>

namespace troupe {

std::vector<std::optional<std::size_t>> choose_backups(std::span<const std::string> hosts,
                                                       std::size_t shards) {
  std::vector<std::optional<std::size_t>> backups(shards);
  std::vector<int> copies(hosts.size());
  for (std::size_t shard = 0; shard < shards && hosts.size() > 1; ++shard) {
    const auto drawbacks = [&](std::size_t node) {
      return std::tuple{hosts[node] == hosts[shard], node >= shards, copies[node]};
    };
    std::size_t best = (shard + 1) % hosts.size();
    for (std::size_t distance = 2; distance < hosts.size(); ++distance) {
      const std::size_t node = (shard + distance) % hosts.size();
      best = drawbacks(node) < drawbacks(best) ? node : best;
    }
    backups[shard] = best;
    ++copies[best];
  }
  return backups;
}

}  // namespace troupe
