#pragma once

#include <troupe/actors/parameters/tables/row_set.hpp>
#include <troupe/messages/schemas/parameters.pb.h>

namespace troupe {

/// A table's rows and its candidates: `Rows` is `row_copy` between shards, and `row_pages` in a snapshot.
template <class Rows>
struct table_contents {
  Rows rows;
  Rows candidates;
  bool is_signed;
};

/// One shard's part of a table. Its *candidates* are the keys that have yet to be admitted. Each has a row of
/// one float, which counts its updates, and they are evicted like rows, with a `max_rows` of their own.
///
/// All that happens to a key depends only on the updates of its bucket, so on no number of shards.
class row_store {
public:
  /// A row has `floats`, with its optimizer's state.
  row_store(const proto::Catalog::Table& table, std::int64_t floats, int buckets);

  [[nodiscard]] const row_pages& rows() const noexcept { return rows_.pages(); }
  [[nodiscard]] std::int64_t count_in(std::span<const int> buckets) const;
  [[nodiscard]] std::int64_t count_missing(std::span<const std::uint64_t> keys) const;
  /// Those of the missing ones that an update would admit.
  [[nodiscard]] std::int64_t count_due(std::span<const std::uint64_t> keys) const;
  [[nodiscard]] array keys_where(const key_filter& is_wanted) const;

  /// Fills `weights` with a row for each key. A key with no row gives its first values, and nothing is
  /// stored.
  void read(std::span<const std::uint64_t> keys, std::span<float> weights) const;

  // An update is these four in turn. `version` is its number.
  /// Counts the candidates among the keys, which are distinct, and gives the batch without those that remain.
  [[nodiscard]] row_batch admit(const row_batch& sums, std::int64_t version);
  /// The rows for the optimizer to change, after making those that are missing. They stay valid until the
  /// next call that changes the store.
  [[nodiscard]] std::vector<float*> open(const key_span& keys, std::int64_t version);
  /// Gives rows these weights and new state, or removes them if the batch has no columns.
  void edit(const row_batch& changes, std::int64_t version);
  void evict(std::span<const int> buckets, std::int64_t version);

  /// These move buckets between stores. The first two look at every key.
  [[nodiscard]] table_contents<row_copy> copy_out(const key_filter& is_wanted) const;
  void remove(const key_filter& is_dropped);
  void adopt(const table_contents<row_copy>& added);

  [[nodiscard]] table_contents<row_pages> snapshot() const {
    return {rows(), candidates_.pages(), is_signed_};
  }
  /// For loading a checkpoint.
  [[nodiscard]] row_set& rows_to_load(bool is_signed);
  [[nodiscard]] row_set& candidates_to_load() noexcept { return candidates_; }

private:
  void first_values(std::uint64_t key, float* weights) const;

  proto::Catalog::Table table_;
  int buckets_;
  row_set rows_;
  row_set candidates_;
  bool is_signed_ = false;
};

[[nodiscard]] inline bool evicts(const proto::Catalog::Table& table) {
  return table.evict_after() > 0 || table.max_rows() > 0;
}

}  // namespace troupe
