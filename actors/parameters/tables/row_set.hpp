#pragma once

#include <troupe/actors/parameters/tables/key_index.hpp>
#include <troupe/actors/parameters/tables/row_batch.hpp>
#include <troupe/actors/parameters/tables/row_pages.hpp>

namespace troupe {

/// Whole rows on their way to another set.
struct row_copy {
  row_batch rows;
  array stamps;  ///< int64.
};

/// Rows by key. It counts those of each bucket, and can evict a bucket's oldest. Its functions take many keys
/// at once, so that their cache misses overlap.
class row_set {
public:
  static constexpr std::size_t absent = key_index::absent;

  row_set(row_pages empty, int buckets, bool evicts)
      : rows_{std::move(empty)}, counts_(buckets), oldest_(evicts ? buckets : 0) {}

  [[nodiscard]] const row_pages& pages() const noexcept { return rows_; }
  [[nodiscard]] std::int64_t count(int bucket) const { return counts_[bucket]; }

  /// Places stay valid until a row is removed.
  [[nodiscard]] std::vector<std::size_t> find(std::span<const std::uint64_t> keys) const;
  /// The place of the key's row, which has this stamp now. A new one has any contents.
  std::size_t put(std::uint64_t key, std::int64_t version);
  /// Stamps a row with a version that is not older than its last.
  void touch(std::size_t place, std::int64_t version) { rows_.stamp(place, version); }
  [[nodiscard]] float* writable_row(std::size_t place) { return rows_.writable_row(place); }
  void remove(std::uint64_t key);

  /// Removes a bucket's rows whose stamps are below `least_stamp`, and then the oldest until at most `most`
  /// are left. Among equal stamps the lowest key goes first, so the outcome does not depend on the set's
  /// history.
  void evict(int bucket, std::int64_t least_stamp, std::int64_t most);

  /// These move rows between sets. The first two look at every key.
  [[nodiscard]] row_copy copy_out(const key_filter& is_wanted, bool is_signed) const;
  void remove_if(const key_filter& is_dropped);
  void adopt(const row_copy& added);

private:
  /// A stamp and a key.
  using age = std::pair<std::int64_t, std::uint64_t>;

  [[nodiscard]] int bucket(std::uint64_t key) const {
    return bucket_of(key, static_cast<int>(counts_.size()));
  }
  void note_age(int bucket, age added);
  void forget_removed(int bucket);

  row_pages rows_;
  key_index places_;
  std::vector<std::int64_t> counts_;
  // For each bucket, a heap with an entry for each row, whose stamp may be older than the row's. It is put
  // right only when it comes to the top, so touching a row costs nothing here.
  std::vector<std::vector<age>> oldest_;
};

}  // namespace troupe
