#pragma once

#include <troupe/messages/array.hpp>
#include <troupe/messages/arrays/huge_pages.hpp>
#include <troupe/messages/schemas/parameters.pb.h>

#include <absl/container/flat_hash_map.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

namespace troupe {

struct row_batch {
  array keys;    ///< uint64.
  array values;  ///< float32, a row for each key.
};

using key_filter = std::function<bool(std::uint64_t)>;

/// Rows in the order of their arrival, each with its optimizer's state behind it. A copy shares the pages
/// until one side writes to them, so it is a cheap snapshot, which another thread may read.
class row_pages {
public:
  /// A row has `slots` parts of `width` floats: its weights, and its state.
  row_pages(std::int64_t width, std::int64_t slots);

  [[nodiscard]] std::int64_t width() const noexcept { return width_; }
  [[nodiscard]] std::int64_t row_bytes() const noexcept { return stride_ * std::int64_t{sizeof(float)}; }
  [[nodiscard]] std::span<const std::uint64_t> keys() const noexcept { return keys_; }

  [[nodiscard]] const float* row(std::size_t place) const {
    return pages_[place >> page_bits_].start + offset(place);
  }
  [[nodiscard]] float* writable_row(std::size_t place);

  /// The place of a new row, with any contents.
  std::size_t add(std::uint64_t key);
  /// The last row takes its place.
  void remove(std::size_t place);

private:
  struct page {
    std::shared_ptr<array> memory;
    float* start;
  };

  [[nodiscard]] page make_page() const;
  [[nodiscard]] std::size_t offset(std::size_t place) const {
    return (place & ((std::size_t{1} << page_bits_) - 1)) * stride_;
  }

  std::int64_t width_;
  std::int64_t stride_;
  unsigned page_bits_;
  std::vector<page> pages_;
  std::vector<std::uint64_t> keys_;
};

/// One shard's rows of a table. Its functions take many keys at once, so that their cache misses overlap.
class row_store {
public:
  row_store(const proto::Catalog::Table& table, std::int64_t slots)
      : seed_{table.seed()}, bound_{table.bound()}, slots_{slots}, rows_{table.width(), slots} {}

  [[nodiscard]] const row_pages& rows() const noexcept { return rows_; }
  [[nodiscard]] std::int64_t count_missing(std::span<const std::uint64_t> keys) const;

  /// Fills `weights` with a row for each key. A key with no row gives its first values, and nothing is
  /// stored.
  void read(std::span<const std::uint64_t> keys, std::span<float> weights) const;

  /// Some rows, as a matrix for each slot.
  struct batch {
    std::vector<std::size_t> places;
    std::vector<array> slots;
  };

  /// Copies rows out, after making those that are missing.
  [[nodiscard]] batch take(std::span<const std::uint64_t> keys);
  void put_back(const batch& changed);

  /// These move rows between stores, with all slots in a row. The first two look at every key.
  [[nodiscard]] row_batch copy_out(const key_filter& is_wanted) const;
  void remove(const key_filter& is_dropped);
  /// Replaces the rows that it has already.
  void adopt(const row_batch& added);

private:
  static constexpr std::size_t absent = -1;

  /// Asks for huge pages: every lookup in a large index would otherwise miss the TLB too.
  template <class T>
  struct index_allocator : std::allocator<T> {
    index_allocator() = default;
    template <class Other>
    index_allocator(const index_allocator<Other>& /*other*/) {}

    [[nodiscard]] T* allocate(std::size_t count) {
      T* start = std::allocator<T>::allocate(count);
      prefer_huge_pages(start, count * sizeof(T));
      return start;
    }
  };

  [[nodiscard]] std::vector<std::size_t> find(std::span<const std::uint64_t> keys) const;
  void first_values(std::uint64_t key, float* weights) const;
  void fetch_ahead(std::span<const std::size_t> places, std::size_t now, std::int64_t slots) const;

  std::uint64_t seed_;
  float bound_;
  std::int64_t slots_;
  row_pages rows_;
  absl::flat_hash_map<std::uint64_t, std::size_t, absl::Hash<std::uint64_t>, std::equal_to<>,
                      index_allocator<std::pair<const std::uint64_t, std::size_t>>>
      places_;
};

}  // namespace troupe
