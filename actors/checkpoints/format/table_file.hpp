#pragma once

// A table's part in a shard's file. The functions block.

#include <troupe/actors/checkpoints/format/stored_model.hpp>
#include <troupe/actors/parameters/tables/row_store.hpp>

namespace troupe {

/// How to save one table.
struct table_saving {
  const proto::Catalog::Table& table;
  std::vector<std::string> slots;
  const key_filter& is_saved;
  /// Of a row that has not changed since this version, only the key is written.
  std::optional<std::int64_t> base_version;
};

struct saved_rows {
  std::int64_t all;
  std::int64_t unchanged;
};

/// The tensors read from `contents` when they are written.
saved_rows add_table(std::vector<tensor_source>& tensors, const table_saving& how,
                     const table_contents<row_pages>& contents);

/// How to load one table.
struct table_loading {
  const proto::Catalog::Table& table;
  std::vector<std::string> slots;  ///< The first of a row's. The others start as zeros.
  std::int64_t stored_version;
  std::int64_t version;  ///< That the store goes on from. Rows stay as old as they were.
  key_filter is_held;
  std::vector<int> held_buckets;
  std::vector<int> owned_buckets;  ///< The table's `memory_limit` counts these.
};

/// It evicts as it goes, so a table with a lower limit than the stored one takes no more than that.
void read_table(const std::function<stored_rows(const row_names&)>& rows_of, const table_loading& how,
                row_store& store);

/// All weights of a stored table.
[[nodiscard]] row_store read_whole_table(const stored_model& stored, const std::string& name);

/// The keys and the weights as an export has them.
void add_exported_table(std::vector<tensor_source>& tensors, const stored_model& stored,
                        const std::string& name);

}  // namespace troupe
