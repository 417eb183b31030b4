#pragma once

#include <troupe/actors/parameters/placement/catalog.hpp>
#include <troupe/actors/parameters/shard/optimizer.hpp>
#include <troupe/actors/parameters/tables/row_store.hpp>

#include <string>
#include <vector>

namespace troupe {

/// What one shard holds of a catalog. It never changes.
struct shard_layout {
  /// This shard's piece of a segment of parameters. The device has a variable for each slot.
  struct segment {
    int first;
    int end;
    range elements;  ///< Not empty.
    array_spec spec;
    std::vector<std::string> slots;

    [[nodiscard]] std::string variable(const std::string& slot) const {
      return slot + ":" + std::to_string(first);
    }
  };

  /// Throws if an optimizer is unknown.
  shard_layout(const proto::Service& service, int own, const operator_registry& operators)
      : contents{service.catalog()},
        shard{own},
        shards{service.shards()},
        held{contents.split(shards).at(own)} {
    for (const proto::Optimizer& optimizer : contents.wire().optimizers()) {
      schemas.push_back(operators.at(optimizer.type()).schema);
    }
    for (int first = 0; first < contents.parameters(); first = contents.segment_end(first)) {
      const range piece = contents.elements(first, contents.segment_end(first)).within(held);
      if (piece.size() > 0) {
        segments.push_back({first,
                            contents.segment_end(first),
                            piece,
                            {master_type(contents.spec(first).type), {piece.size()}},
                            slots_of(contents.wire().parameters(first).optimizer())});
      }
    }
  }

  /// Integers have the optimizer -1.
  [[nodiscard]] std::vector<std::string> slots_of(int optimizer) const {
    return optimizer < 0 ? std::vector<std::string>{"Weights"} : optimizer_slots(schemas.at(optimizer));
  }

  /// The segments from the first that ends after `parameter` on.
  [[nodiscard]] std::span<const segment> segments_from(int parameter) const {
    return {std::ranges::upper_bound(segments, parameter, {}, &segment::end), segments.end()};
  }

  catalog contents;
  int shard;
  int shards;
  range held;
  std::vector<operator_schema> schemas;  ///< By optimizer.
  std::vector<segment> segments;
};

/// All of a shard's numbers in host memory: `row_store` to start from, or `row_pages` in a snapshot.
template <class Table>
struct shard_values {
  std::vector<std::vector<array>>
      segments;  ///< For each, its slots in order. Those that are missing are zeros.
  std::vector<Table> tables;
  std::vector<std::int64_t> versions;  ///< Of each parameter, and then of each table.
};

/// A shard's tables. Its snapshots share them, and they outlive a generation in which no row changes shards.
using shared_tables = std::shared_ptr<std::vector<row_store>>;

}  // namespace troupe
