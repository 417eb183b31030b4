#include <troupe/actors/parameters/placement/routes.hpp>

#include <algorithm>

namespace troupe {
namespace {

bool has(const auto& list, const auto& wanted) {
  return std::ranges::find(list, wanted) != list.end();
}

/// The shards on the node's host, with its own first.
std::vector<int> shards_near(std::uint64_t node, const proto::Service& service) {
  const proto::Service::Host* host = shared_host_of(node, service);
  std::vector<int> near;
  for (int shard = 0; shard < service.places_size(); ++shard) {
    if (const std::uint64_t other = service.places(shard).shard().node(); other == node) {
      near.insert(near.begin(), shard);
    } else if (host != nullptr && has(host->nodes(), other)) {
      near.push_back(shard);
    }
  }
  return near;
}

/// Deals the pieces of other hosts to the `near` shards, in the same way for every trainer of the host.
std::vector<route> through_relays(std::vector<route> made, std::vector<int> near, const piece_map& pieces) {
  std::ranges::sort(near);
  std::vector<route> relays;
  std::ranges::transform(near, std::back_inserter(relays), [](int shard) { return route{shard, true}; });
  for (const auto list : {&route::pushed, &route::pulled}) {
    std::vector<int> far;
    for (route& direct : made) {
      std::erase_if(direct.*list, [&](int piece) {
        const bool crosses = !has(near, direct.shard) && pieces.elements(piece).size() > 0;
        if (crosses) {
          far.push_back(piece);
          direct.relayed_pulls += list == &route::pulled ? 1 : 0;
        }
        return crosses;
      });
    }
    std::ranges::sort(far);
    for (std::size_t turn = 0; turn < far.size(); ++turn) {
      (relays[turn % relays.size()].*list).push_back(far[turn]);
    }
  }
  made.insert(made.end(), relays.begin(), relays.end());
  return made;
}

}  // namespace

const proto::Service::Host* shared_host_of(std::uint64_t node, const proto::Service& service) {
  const auto& hosts = service.shared_hosts();
  const auto found = std::ranges::find_if(hosts, [node](const auto& one) { return has(one.nodes(), node); });
  return found != hosts.end() ? &*found : nullptr;
}

routes routes::of(std::uint64_t node, const proto::Service& service, const piece_map& pieces) {
  routes made;
  for (int shard = 0; shard < service.places_size(); ++shard) {
    made.direct.push_back({shard});
  }
  const std::vector<int> near = shards_near(node, service);
  for (int piece = 0; piece < pieces.pieces(); ++piece) {
    const auto& holders = service.placement(piece).holders();
    // Where steps are committed a replica is never behind, so one at hand saves the journey.
    const auto at_hand = service.commits_steps() ? std::ranges::find_first_of(near, holders) : near.end();
    const int source = at_hand != near.end() ? *at_hand : holders[0];
    if (pieces.is_dense(piece)) {
      made.direct.at(holders[0]).pushed.push_back(piece);
      made.direct.at(source).pulled.push_back(piece);
    } else {
      made.pushed_buckets.push_back(holders[0]);
      made.pulled_buckets.push_back(source);
    }
  }
  const proto::Service::Host* host = shared_host_of(node, service);
  const bool has_relays =
      host != nullptr && host->trainers() > 1 && !near.empty() && !pieces.contents().wire().shards_weights();
  made.shared = has_relays ? through_relays(made.direct, near, pieces) : made.direct;
  return made;
}

}  // namespace troupe
