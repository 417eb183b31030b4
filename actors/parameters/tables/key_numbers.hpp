#pragma once

#include <troupe/actors/parameters/tables/key_index.hpp>

#include <bit>
#include <cstdint>
#include <vector>

namespace troupe {

/// Numbers the distinct keys of one batch in order of their arrival. It never grows or forgets, which makes
/// it several times faster than a hash map.
class key_numbers {
public:
  /// For fewer than 2^32 calls of `number`.
  explicit key_numbers(std::size_t calls)
      : cells_(std::bit_ceil((4 * calls) + 2)), shift_{std::countl_zero(cells_.size()) + 1} {
    keys_.reserve(calls);
  }

  [[nodiscard]] std::uint32_t number(std::uint64_t key) {
    std::size_t cell = first_cell(key, shift_);
    while (cells_[cell] != 0 && keys_[cells_[cell] - 1] != key) {
      cell = (cell + 1) & (cells_.size() - 1);
    }
    if (cells_[cell] == 0) {
      keys_.push_back(key);
      cells_[cell] = static_cast<std::uint32_t>(keys_.size());
    }
    return cells_[cell] - 1;
  }

  [[nodiscard]] std::size_t size() const noexcept { return keys_.size(); }
  [[nodiscard]] std::vector<std::uint64_t> keys() && { return std::move(keys_); }

private:
  std::vector<std::uint32_t> cells_;  // A key's number plus 1.
  int shift_;
  std::vector<std::uint64_t> keys_;
};

}  // namespace troupe
