#pragma once

#include <cstddef>
#include <cstdint>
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
  std::vector<std::uint8_t> merges_;  // How many merges follow each input.
};

}  // namespace troupe
