#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <utility>

namespace troupe {

/// The node that has asked for a transfer, and its number for it.
using transfer_id = std::pair<std::uint64_t, std::int64_t>;

/// A send or a receive of NCCL's holds its card until the peer has reached the other, so cards that took
/// their transfers in different orders would wait for each other for ever. Here the two ends of each agree on
/// a *turn*, the later of one proposal from each, as in Skeen's ordering of multicasts. Every node goes by
/// turns, one transfer at a time. So the earliest in the whole job is always first at both its ends.
class transfer_order {
public:
  /// On the node that asks. No later transfer goes ahead until this one is fixed.
  [[nodiscard]] std::int64_t propose(transfer_id id) { return place(id, ++clock_, false); }

  /// On the other. The answer is final.
  [[nodiscard]] std::int64_t answer(transfer_id id, std::int64_t proposed) {
    return place(id, std::max(clock_ + 1, proposed), true);
  }

  void fix(transfer_id id, std::int64_t turn) {
    if (drop(id)) {
      place(id, turn, true);
    }
  }

  /// Returns whether it was still waiting.
  bool drop(transfer_id id) {
    const auto found = turns_.extract(id);
    return found && queue_.erase({found.mapped(), id}) > 0;
  }

  /// For a node that has no transfer under way.
  [[nodiscard]] std::optional<transfer_id> take_next() {
    if (queue_.empty() || !queue_.begin()->second) {
      return std::nullopt;
    }
    const transfer_id next = queue_.begin()->first.second;
    drop(next);
    return next;
  }

private:
  std::int64_t place(transfer_id id, std::int64_t turn, bool is_fixed) {
    clock_ = std::max(clock_, turn);
    turns_.emplace(id, turn);
    queue_.emplace(std::pair{turn, id}, is_fixed);
    return turn;
  }

  std::int64_t clock_ = 0;
  std::map<transfer_id, std::int64_t> turns_;
  std::map<std::pair<std::int64_t, transfer_id>, bool> queue_;  // Whether each is fixed.
};

}  // namespace troupe
