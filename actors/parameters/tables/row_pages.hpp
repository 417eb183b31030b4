#pragma once

#include <troupe/messages/array.hpp>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

namespace troupe {

/// Rows of floats, each with its key and its *stamp*: the version of the table that last changed it. A copy
/// shares the pages until one side writes to them, so it is a cheap snapshot, which another thread may read.
class row_pages {
public:
  /// A row of `floats` holds its *slots* in turn: the weights, and their optimizer's state. Each has `width`
  /// floats, or what is left.
  row_pages(std::int64_t width, std::int64_t floats);

  [[nodiscard]] std::int64_t width() const noexcept { return width_; }
  [[nodiscard]] std::int64_t floats() const noexcept { return floats_; }
  [[nodiscard]] std::int64_t slots() const noexcept { return (floats_ + width_ - 1) / width_; }
  [[nodiscard]] std::int64_t slot_width(std::int64_t slot) const {
    return std::min(width_, floats_ - (slot * width_));
  }
  [[nodiscard]] std::int64_t row_bytes() const noexcept { return floats_ * std::int64_t{sizeof(float)}; }

  [[nodiscard]] std::span<const std::uint64_t> keys() const noexcept { return keys_; }
  [[nodiscard]] std::span<const std::int64_t> stamps() const noexcept { return stamps_; }
  void stamp(std::size_t place, std::int64_t version) { stamps_[place] = version; }

  /// Both are valid until the next `add` or `remove`.
  [[nodiscard]] const float* row(std::size_t place) const {
    return pages_[place >> page_bits_].start + offset(place);
  }
  [[nodiscard]] float* writable_row(std::size_t place) {
    const std::size_t number = place >> page_bits_;
    if (pages_[number].memory.use_count() > 1) {
      renew_page(number, pages_[number].memory->size());
    }
    std::atomic_thread_fence(std::memory_order_acquire);  // A snapshot's reader may just have let go of it.
    return pages_[number].start + offset(place);
  }

  /// The place of a new row, with any contents.
  std::size_t add(std::uint64_t key, std::int64_t version);
  /// The last row takes its place.
  void remove(std::size_t place);

private:
  struct page {
    std::shared_ptr<array> memory;
    float* start = nullptr;
  };

  /// Moves its rows to new memory of that many floats.
  void renew_page(std::size_t number, std::int64_t size);
  [[nodiscard]] std::size_t offset(std::size_t place) const {
    return (place & ((std::size_t{1} << page_bits_) - 1)) * floats_;
  }

  std::int64_t width_;
  std::int64_t floats_;
  unsigned page_bits_;
  std::vector<page> pages_;  // The first starts small, and doubles until it is whole.
  std::vector<std::uint64_t> keys_;
  std::vector<std::int64_t> stamps_;
};

}  // namespace troupe
