#pragma once

#include <troupe/messages/array.hpp>

#include <cstdint>
#include <span>

namespace troupe {

/// Spreads keys over a table of 2^(64 - shift) cells. It has nothing in common with the hash of their
/// buckets.
[[nodiscard]] constexpr std::size_t first_cell(std::uint64_t key, int shift) {
  constexpr std::uint64_t odd = 0xD6E8'FEB8'6659'FD93U;
  const std::uint64_t spread = key * odd;
  return ((spread ^ (spread >> 32U)) * odd) >> shift;
}

/// A hash map from keys to places. A large one is bound by its cache misses, and a search here mostly takes
/// one, where a Swiss table takes two. Removing leaves no tombstone, so endless turnover neither slows nor
/// grows it.
class key_index {
public:
  static constexpr std::size_t absent = -1;

  key_index() { resize(4); }
  key_index(key_index&&) = default;
  key_index& operator=(key_index&&) = default;

  void prefetch(std::uint64_t key) const { __builtin_prefetch(&cells_[first_cell(key, shift_)]); }
  [[nodiscard]] std::size_t find(std::uint64_t key) const { return cells_[cell_of(key)].place; }
  /// Adds the key if it is missing.
  void set(std::uint64_t key, std::size_t place);
  /// The key must be there.
  void erase(std::uint64_t key);

private:
  struct cell {
    std::uint64_t key;
    std::size_t place;  // `absent` in an empty one.
  };

  [[nodiscard]] std::size_t next(std::size_t at) const { return (at + 1) & (cells_.size() - 1); }
  /// The key's own, or the empty one where it would go.
  [[nodiscard]] std::size_t cell_of(std::uint64_t key) const {
    std::size_t at = first_cell(key, shift_);
    while (cells_[at].key != key && cells_[at].place != absent) {
      at = next(at);
    }
    return at;
  }
  void resize(std::size_t cells);

  array memory_;
  std::span<cell> cells_;
  int shift_ = 0;
  std::size_t size_ = 0;
};

}  // namespace troupe
