#pragma once

#include <troupe/actors/parameters/placement/piece_map.hpp>
#include <troupe/actors/parameters/shard/optimizer.hpp>
#include <troupe/actors/parameters/tables/row_store.hpp>

#include <string>
#include <vector>

namespace troupe {

/// How a shard would keep each piece of a catalog. It never changes.
class shard_layout : public piece_map {
public:
  /// One piece's part of a segment of parameters. The device has a variable for each slot.
  struct segment {
    int first;
    int end;
    range elements;  ///< Not empty.
    array_spec spec;
    std::vector<std::string> slots;

    [[nodiscard]] std::string variable(const std::string& slot) const {
      return slot + ":" + std::to_string(elements.first);
    }
  };

  /// Throws if an optimizer is unknown.
  shard_layout(const proto::Service& service, const operator_registry& operators) : piece_map{service} {
    for (const proto::Optimizer& optimizer : contents().wire().optimizers()) {
      schemas_.push_back(optimizer_schema(optimizer.type(), operators));
    }
    for (int piece = 0; piece < dense_pieces(); ++piece) {
      for (auto [first, last] = parameters(piece); first < last; first = contents().segment_end(first)) {
        const int end = std::min(contents().segment_end(first), last);
        if (const range part = contents().elements(first, end).within(elements(piece)); part.size() > 0) {
          segments_.push_back({first,
                               end,
                               part,
                               {master_type(contents().spec(first).type), {part.size()}},
                               slots_of(contents().wire().parameters(first).optimizer())});
        }
      }
    }
  }

  [[nodiscard]] const operator_schema& schema(int optimizer) const { return schemas_.at(optimizer); }

  /// Integers have the optimizer -1.
  [[nodiscard]] std::vector<std::string> slots_of(int optimizer) const {
    return optimizer < 0 ? std::vector<std::string>{"Weights"} : optimizer_slots(schema(optimizer));
  }

  [[nodiscard]] row_store empty_table(int number) const {
    const proto::Catalog::Table& table = contents().wire().tables(number);
    const bool is_small = is_row_wise(contents().wire().optimizers(table.optimizer()).type());
    return {table, is_small ? table.width() + 1 : table.width() * std::ssize(slots_of(table.optimizer())),
            buckets()};
  }

  /// Those that have an element of `part`, in order.
  [[nodiscard]] std::span<const segment> segments_in(const range& part) const {
    const auto first = std::ranges::upper_bound(segments_, part.first, {},
                                                [](const segment& one) { return one.elements.end; });
    return {first, std::find_if(first, segments_.end(), [&](const segment& one) {
              return part.size() == 0 || one.elements.first >= part.end;
            })};
  }

  /// None for a bucket.
  [[nodiscard]] std::span<const segment> segments_of(int piece) const {
    return segments_in(is_dense(piece) ? elements(piece) : range{});
  }

  /// The positions, among all parameters and then all tables, of those whose versions a piece counts.
  [[nodiscard]] std::pair<int, int> versioned(int piece) const {
    const int tables_start = contents().parameters();
    return is_dense(piece) ? parameters(piece)
                           : std::pair{tables_start, tables_start + contents().wire().tables_size()};
  }

private:
  std::vector<operator_schema> schemas_;  // By optimizer.
  std::vector<segment> segments_;
};

/// What a piece has applied.
struct piece_progress {
  std::vector<std::int64_t> versions;  ///< Of those that `shard_layout::versioned` names.
  std::vector<std::int64_t> ledger;    ///< See proto::Push.
};

/// One piece's numbers in host memory.
struct piece_values {
  int piece;
  piece_progress progress;
  std::vector<std::vector<array>> segments;    ///< For each, its slots in order. Missing ones are zeros.
  std::vector<table_contents<row_copy>> rows;  ///< By table. Empty if it has none.
  bool is_own = false;  ///< Nothing else uses the memory of `segments`, so a device may keep it.
};

/// What a shard starts from, with `row_store`, or saves, with a snapshot. The rows are in the tables.
template <class Table>
struct shard_values {
  std::vector<piece_values> pieces;
  std::vector<Table> tables;
};

using shard_snapshot = shard_values<table_contents<row_pages>>;

}  // namespace troupe
