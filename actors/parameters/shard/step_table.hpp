#pragma once

#include <algorithm>
#include <compare>
#include <cstdint>
#include <map>
#include <set>
#include <span>
#include <vector>

namespace troupe {

/// One shard's part in committing the steps of a synchronous run. It has no gradients and sends nothing, so
/// that a test can search all orders of its events.
///
/// 1. Each trainer pushes each piece to its owner, and *closes* the step on every shard.
/// 2. The owner sums a piece that all have pushed, and gives the sum to the piece's followers.
/// 3. A shard is *prepared* when all have closed, and its sums are made and acknowledged. It then votes.
/// 4. A trainer that has every shard's vote *seals* the step on every shard.
/// 5. A shard that all have sealed applies the step to each piece that it holds.
///
/// That keeps two invariants, from which `settle` (settlement.hpp) can always go forward:
///
/// - *Prepared before applied.* If any shard has applied a step, every holder of every piece has its sum.
/// - *Sums are owned.* A sum lies in its holder's own memory, so it outlives every other process.
class step_table {
public:
  /// Starts a generation in which `steps` are applied. With `keeps_sums` every holder has the next step's.
  void resume(std::int64_t steps, int trainers, std::span<const int> owned, bool keeps_sums);

  /// The step under way makes it one more.
  [[nodiscard]] std::int64_t steps() const noexcept { return steps_; }

  /// Throws unless a push with that number is of the step under way.
  void check_number(std::int64_t number) const;

  /// Each trainer does each of these once in a generation and step, and pushes each piece once.
  /// A relay pushes for several.
  void push(int piece, int trainers = 1) {
    if (unsummed_.contains(piece)) {
      unsummed_[piece] -= trainers;
    }
  }
  /// In place of all pushes of a piece, if it comes in terms.
  void complete(int piece) {
    if (unsummed_.contains(piece)) {
      unsummed_[piece] = 0;
    }
  }
  void close() noexcept { unclosed_ -= unclosed_ > 0 ? 1 : 0; }
  void seal() noexcept { --unsealed_; }

  /// The pieces that all have pushed. Call `hold` with each sum, and `acknowledge` when its followers have
  /// it.
  [[nodiscard]] std::vector<int> take_complete();
  void hold(int piece) { sums_.insert(piece); }
  void acknowledge(int piece) { unacknowledged_.erase(piece); }
  [[nodiscard]] bool has_sum(int piece) const { return sums_.contains(piece); }
  [[nodiscard]] bool has_sums(const auto& pieces) const {
    return std::ranges::all_of(pieces, [this](int piece) { return has_sum(piece); });
  }

  [[nodiscard]] bool is_closed() const noexcept { return unclosed_ == 0; }
  [[nodiscard]] bool is_prepared() const noexcept { return is_closed() && unacknowledged_.empty(); }
  [[nodiscard]] bool is_sealed() const noexcept { return unsealed_ == 0; }

  /// The step has been applied.
  void next() { resume(steps_ + 1, trainers_, std::vector{owned_}, false); }

  auto operator<=>(const step_table&) const = default;

private:
  std::int64_t steps_ = 0;
  int trainers_ = 0;
  std::vector<int> owned_;
  std::map<int, int> unsummed_;  // How many pushes each lacks.
  std::set<int> unacknowledged_;
  std::set<int> sums_;
  int unclosed_ = 0;
  int unsealed_ = 0;
};

}  // namespace troupe
