#pragma once

#include <troupe/actors/parameters/shard/shard_work.hpp>

#include <map>
#include <memory>

namespace troupe {

/// A shard's rows of all tables: what its updates do to them, and the room that they may take.
class shard_tables {
public:
  shard_tables(std::shared_ptr<const shard_layout> layout, std::vector<row_store> stores)
      : layout_{std::move(layout)}, stores_{std::move(stores)} {}

  [[nodiscard]] std::span<row_store> stores() noexcept { return stores_; }
  [[nodiscard]] std::span<const row_store> stores() const noexcept { return stores_; }

  /// Starts a generation. The limits count only these pieces.
  void own(std::span<const int> pieces);
  [[nodiscard]] const key_filter& is_owned() const noexcept { return is_owned_; }

  /// Sets room aside for the new rows, under `voter`, until that is given to `release`. They are all owned.
  [[nodiscard]] result<void> reserve(int voter, const table_update& rows);
  void release(int voter);

  /// Starts an update of some buckets, whose version is the step's number. Call `finish` when the work is
  /// done.
  void start(const table_update& rows, std::span<const int> pieces, const optimizer_step& step,
             const proto::Record& record, shard_work& work);
  void finish();

private:
  struct open_update {
    table_update rows;
    std::vector<int> buckets;
    std::int64_t version;
    std::vector<array> slots;  // Copies of the rows, if a device updates them.
  };

  std::shared_ptr<const shard_layout> layout_;
  std::vector<row_store> stores_;
  std::vector<int> owned_buckets_;
  key_filter is_owned_;
  std::map<int, std::map<int, std::int64_t>> reserved_;  // By table, then by voter.
  std::vector<open_update> open_;
};

}  // namespace troupe
