#include <troupe/actors/recovery/settlement.hpp>

#include <algorithm>
#include <numeric>

namespace troupe {
namespace {

struct piece_copy {
  std::uint64_t node;
  const proto::Holdings::Piece* held;

  /// It rises with each update, so it tells apart the copies of one piece.
  [[nodiscard]] std::int64_t progress() const {
    return std::reduce(held->ledger().begin(), held->ledger().end());
  }
};

using copy_list = std::vector<piece_copy>;

std::int64_t furthest(const copy_list& copies) {
  return copies.empty() ? 0 : std::ranges::max(copies, {}, &piece_copy::progress).progress();
}

void settle_rounds(std::vector<copy_list>& pieces, settlement& found) {
  for (copy_list& copies : pieces) {
    std::erase_if(copies, [&, most = furthest(copies)](const piece_copy& one) {
      if (one.progress() < most) {
        found.behind[one.node].push_back(one.held->piece());
      }
      return one.progress() < most;
    });
    if (copies.empty()) {
      continue;
    }
    const auto& ledger = copies.front().held->ledger();
    if (found.least.empty()) {
      found.most = found.least = {ledger.begin(), ledger.end()};
    }
    std::ranges::transform(found.least, ledger, found.least.begin(), std::ranges::min);
    std::ranges::transform(found.most, ledger, found.most.begin(), std::ranges::max);
  }
}

/// Returns whether every copy has the sums of the step after those that count.
bool settle_step(std::vector<copy_list>& pieces, settlement& found) {
  const std::int64_t steps = furthest(std::ranges::max(pieces, {}, furthest));
  found.most = found.least = {steps};
  bool are_prepared = true;
  for (copy_list& copies : pieces) {
    std::erase_if(copies, [&](const piece_copy& one) {
      return one.progress() + (one.held->has_sums() ? 1 : 0) < steps;
    });
    are_prepared = are_prepared && std::ranges::all_of(copies, [&](const piece_copy& one) {
                     return one.progress() == steps && one.held->has_sums();
                   });
  }
  return are_prepared;
}

}  // namespace

bool settlement::is_whole() const {
  return !holders.empty() && std::ranges::none_of(holders, [](const auto& nodes) { return nodes.empty(); });
}

std::optional<std::int64_t> settlement::level() const {
  return !least.empty() && std::ranges::min(least) == std::ranges::max(most) ? std::optional{least.front()}
                                                                             : std::nullopt;
}

settlement settle(const placement& before, const std::map<std::uint64_t, proto::Holdings>& reports,
                  bool commits_steps) {
  std::vector<copy_list> pieces(before.size());
  std::map<std::pair<int, std::int64_t>, const proto::Record*> records;
  for (const auto& [node, report] : reports) {
    for (const proto::Holdings::Piece& held : report.pieces()) {
      pieces.at(held.piece()).push_back({node, &held});
    }
    for (const proto::Record& record : report.records()) {
      records.emplace(std::pair{record.streams(0), record.number()}, &record);
    }
  }
  settlement found;
  std::ranges::transform(records, std::back_inserter(found.records),
                         [](const auto& entry) { return *entry.second; });
  if (!commits_steps) {
    settle_rounds(pieces, found);
  } else if (settle_step(pieces, found)) {
    for (const auto& [node, report] : reports) {
      if (report.open().number() == found.least.front() + 1) {
        found.kept = report.open();
      }
    }
  }
  for (std::size_t piece = 0; piece < pieces.size(); ++piece) {
    std::vector<std::uint64_t>& nodes = found.holders.emplace_back();
    std::ranges::transform(pieces[piece], std::back_inserter(nodes), &piece_copy::node);
    std::ranges::stable_sort(nodes, {},
                             [&](std::uint64_t node) { return std::ranges::find(before[piece], node); });
  }
  return found;
}

}  // namespace troupe
