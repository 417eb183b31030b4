#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

namespace troupe {

/// The one order in which Troupe combines contributions.
///
/// A list is split at the largest power of two below its length, each side is combined, and then the two:
/// five make ((a+b)+(c+d))+e. That is a binary trie over the positions in the list. So the result is the same
/// when a whole subtree arrives as one input, already combined, under the position of its first leaf.
class sum_tree {
public:
  /// The greatest number of partial results that are alive at once.
  static constexpr std::size_t max_depth = 64;

  /// The leaves under one node. `span` is a power of two, and may reach past the last leaf.
  struct subtree {
    std::int64_t first;
    std::int64_t span;

    [[nodiscard]] subtree sibling() const noexcept { return {first ^ span, span}; }
    [[nodiscard]] subtree parent() const noexcept { return {first & ~span, 2 * span}; }
  };

  /// Goes up from `start`, in a tree of that many leaves, for as long as `take(sibling)` has the other side.
  /// Gives the node that it has reached, whose span is at least `leaves` if that is the root.
  template <class Take>
  [[nodiscard]] static subtree climb(subtree start, std::int64_t leaves, const Take& take) {
    // With nothing on the right, a node's sum is its parent's too.
    while (start.span < leaves && (start.sibling().first >= leaves || take(start.sibling()))) {
      start = start.parent();
    }
    return start;
  }

  /// The first position on the right side of the lowest node that is above two different positions.
  [[nodiscard]] static std::int64_t split(std::int64_t first, std::int64_t last) noexcept {
    const std::size_t below = meeting_height(first, last) - 1;
    return last >> below << below;
  }

  /// Follows inputs as they come, for a list whose positions are not all at hand. Equal ones merge at once.
  class cursor {
  public:
    /// Where the next input goes on the stack of `walk`.
    [[nodiscard]] std::size_t depth() const noexcept { return depth_; }

    /// Takes an input, given the position of the one after it, and calls `merge(depth)` as `walk` would.
    template <class Merge>
    void take(std::int64_t position, std::optional<std::int64_t> next, const Merge& merge) {
      const std::size_t height = next ? meeting_height(position, *next) : max_depth;
      for (; depth_ > 0 && heights_[depth_ - 1] <= height; --depth_) {
        merge(depth_ - 1);
      }
      heights_[depth_++] = static_cast<std::uint8_t>(height);
    }

  private:
    std::array<std::uint8_t, max_depth + 1> heights_{};  // At which each partial result meets the next.
    std::size_t depth_ = 0;
  };

  /// Inputs at positions 0 to `count` - 1.
  explicit sum_tree(std::size_t count);

  /// Inputs at `positions`, which must rise.
  explicit sum_tree(std::span<const std::int64_t> positions);

  [[nodiscard]] std::size_t inputs() const noexcept { return merges_.size(); }

  /// Walks the tree with a stack: `push(input, depth)` puts an input at a depth, and `merge(depth, last)`
  /// combines what is at `depth` (on the left) with what is at `depth + 1`, and leaves it at `depth`.
  template <class Push, class Merge>
  void walk(const Push& push, const Merge& merge) const {
    std::size_t size = 0;
    for (std::size_t input = 0; input < merges_.size(); ++input) {
      push(input, size++);
      for (int merges = merges_[input]; merges > 0; --merges) {
        --size;
        merge(size - 1, size == 1 && input + 1 == merges_.size());
      }
    }
  }

  /// The sum of one value per input.
  [[nodiscard]] double sum(std::span<const double> values) const;

private:
  /// Two leaves meet at the highest bit in which their positions differ.
  [[nodiscard]] static std::size_t meeting_height(std::int64_t left, std::int64_t right) noexcept {
    return std::bit_width(static_cast<std::uint64_t>(left ^ right));
  }

  std::vector<std::uint8_t> merges_;  // How many merges follow each input.
};

}  // namespace troupe
