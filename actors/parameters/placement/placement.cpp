#include <troupe/actors/parameters/placement/piece_map.hpp>
#include <troupe/actors/parameters/placement/placement.hpp>

#include <algorithm>
#include <map>
#include <tuple>

namespace troupe {
namespace {

/// Places pieces of one kind, which all weigh the same. Nodes are positions among the candidates.
class placer {
public:
  placer(std::span<const std::vector<std::uint64_t>> before, std::span<const candidate> candidates)
      : candidates_{candidates}, before_(before.size()), chosen_(before.size()), load_(candidates.size()) {
    std::map<std::uint64_t, int> positions;
    std::map<std::string_view, int> hosts;
    for (const candidate& one : candidates) {
      positions.emplace(one.node, hosts_.size());
      hosts_.push_back(hosts.emplace(one.host, hosts.size()).first->second);
    }
    for (std::size_t piece = 0; piece < before.size(); ++piece) {
      for (const std::uint64_t node : before[piece]) {
        if (const auto found = positions.find(node); found != positions.end()) {
          before_[piece].push_back(found->second);
        }
      }
    }
  }

  void write(std::span<std::vector<std::uint64_t>> after, std::size_t copies) {
    // First what stays, so that the loads are known when the gaps are filled.
    for (const bool only_kept : {true, false}) {
      for (std::size_t piece = 0; piece < chosen_.size(); ++piece) {
        while (chosen_[piece].size() < copies && add_holder(piece, only_kept)) {
        }
      }
    }
    for (int level = std::ranges::max(load_); level > std::ranges::min(load_) + 1; --level) {
      // A copy that has yet to be made can go elsewhere for nothing.
      for (const bool only_new : {true, false}) {
        for (std::size_t piece = 0; piece < chosen_.size(); ++piece) {
          relieve(piece, level, only_new);
        }
      }
    }
    even_out_owners();
    for (std::size_t piece = 0; piece < chosen_.size(); ++piece) {
      after[piece].clear();
      std::ranges::transform(chosen_[piece], std::back_inserter(after[piece]),
                             [this](int node) { return candidates_[node].node; });
    }
  }

private:
  [[nodiscard]] int nodes() const { return static_cast<int>(candidates_.size()); }

  /// What speaks against `node` beside `others`, worst first.
  [[nodiscard]] std::tuple<bool, bool, bool, bool> drawbacks(int node, std::span<const int> others) const {
    return {std::ranges::count(others, node) > 0,
            std::ranges::any_of(others, [&](int other) { return hosts_[other] == hosts_[node]; }),
            candidates_[node].stands_in, candidates_[node].is_slow};
  }

  bool add_holder(std::size_t piece, bool only_kept) {
    std::vector<int>& holders = chosen_[piece];
    const std::vector<int>& earlier = before_[piece];
    const auto rank = [&](int node) {
      return std::tuple{drawbacks(node, holders), std::ranges::find(earlier, node) - earlier.begin(),
                        load_[node]};
    };
    int best = holders.empty() ? 0 : holders.back();
    for (int turn = 0, node = best; turn < nodes(); ++turn, node = (node + 1) % nodes()) {
      best = rank(node) < rank(best) ? node : best;
    }
    if (only_kept && std::ranges::count(earlier, best) == 0) {
      return false;
    }
    holders.push_back(best);
    ++load_[best];
    return true;
  }

  /// Moves a copy from a node that holds `level` pieces to one that holds at least two fewer.
  void relieve(std::size_t piece, int level, bool only_new) {
    std::vector<int>& holders = chosen_[piece];
    for (int& holder : holders) {
      if (load_[holder] < level || (only_new && std::ranges::count(before_[piece], holder) > 0)) {
        continue;
      }
      std::vector<int> others = holders;
      std::erase(others, holder);
      int best = holder;
      for (int node = 0; node < nodes(); ++node) {
        best =
            load_[node] < load_[best] && drawbacks(node, others) == drawbacks(holder, others) ? node : best;
      }
      if (load_[best] + 1 < load_[holder]) {
        --load_[holder];
        ++load_[holder = best];
      }
    }
  }

  void even_out_owners() {
    std::vector<int> owned(nodes());
    std::ranges::for_each(chosen_, [&](const std::vector<int>& holders) { ++owned[holders.front()]; });
    for (bool has_changed = true; std::exchange(has_changed, false);) {
      for (std::vector<int>& holders : chosen_) {
        for (int& holder : holders) {
          if (!candidates_[holder].stands_in && !candidates_[holder].is_slow &&
              owned[holder] + 1 < owned[holders.front()]) {
            --owned[holders.front()];
            ++owned[holder];
            std::swap(holder, holders.front());
            has_changed = true;
          }
        }
      }
    }
  }

  std::span<const candidate> candidates_;
  std::vector<int> hosts_;
  std::vector<std::vector<int>> before_;
  std::vector<std::vector<int>> chosen_;
  std::vector<int> load_;
};

}  // namespace

placement place(placement before, int dense_pieces, std::span<const candidate> candidates, int copies) {
  const std::span all{before};
  for (const std::span kind : {all.first(dense_pieces), all.subspan(dense_pieces)}) {
    placer{kind, candidates}.write(kind, std::min<std::size_t>(copies, candidates.size()));
  }
  return before;
}

placement first_placement(proto::Service& service, std::span<const candidate> candidates) {
  std::vector<std::uint64_t> owners;
  for (const candidate& one : candidates) {
    if (!one.stands_in) {
      owners.push_back(one.node);
    }
  }
  const catalog contents{service.catalog()};
  const auto shards = static_cast<int>(owners.size());
  service.set_dense_pieces(piece_map::dense_pieces_for(contents, shards));
  placement seeds;
  for (const std::int64_t count : {service.dense_pieces(), piece_map::buckets_for(contents, shards)}) {
    for (std::int64_t piece = 0; piece < count; ++piece) {
      seeds.push_back({owners[service.slices() > 0 ? piece % shards : piece * shards / count]});
    }
  }
  return place(std::move(seeds), service.dense_pieces(), candidates, service.copies());
}

void write_placement(proto::Service& service, const placement& holders, const placement& wanted) {
  std::map<std::uint64_t, int> places;
  for (const proto::Service::Place& one : service.places()) {
    places.emplace(one.shard().node(), places.size());
  }
  service.clear_placement();
  for (std::size_t piece = 0; piece < holders.size(); ++piece) {
    proto::Service::Holders& entry = *service.add_placement();
    std::ranges::for_each(holders[piece], [&](std::uint64_t node) { entry.add_holders(places.at(node)); });
    for (const std::uint64_t node : wanted[piece]) {
      if (std::ranges::count(holders[piece], node) == 0) {
        entry.add_learners(places.at(node));
      }
    }
  }
}

placement read_placement(const proto::Service& service) {
  placement holders;
  for (const proto::Service::Holders& entry : service.placement()) {
    std::ranges::transform(entry.holders(), std::back_inserter(holders.emplace_back()),
                           [&](int one) { return service.places(one).shard().node(); });
  }
  return holders;
}

}  // namespace troupe
