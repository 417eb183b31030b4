#pragma once

#include <troupe/actors/parameters/placement/shard_layout.hpp>
#include <troupe/messages/message.hpp>
#include <troupe/messages/schemas/recovery.pb.h>

#include <cstdint>
#include <span>
#include <vector>

namespace troupe {

/// Some or all of one shard's numbers, in a form that needs no catalog: a proto::Image with its arrays told
/// apart.
struct image {
  /// Consecutive elements of one segment. Slots that are missing at the end are zeros.
  struct piece {
    std::int64_t first;
    std::vector<array> slots;

    [[nodiscard]] range elements() const { return {first, first + slots.front().size()}; }
  };

  std::vector<piece> pieces;
  std::vector<std::int64_t> versions;
  std::vector<row_changes> tables;

  [[nodiscard]] static image from(const proto::Image& body, std::span<const array> arrays);
  [[nodiscard]] message<proto::Image> pack() const;

  /// Its elements within `wanted`, which share its memory, and no rows.
  [[nodiscard]] image dense_part(const range& wanted) const;
};

/// The rows that belong to one of `shards`, as new ones.
[[nodiscard]] row_changes rows_for(const row_pages& rows, int shard, int shards);

/// A shard's values, from images that hold each of its elements and rows once. It frees each when it is done
/// with it. Throws if an element is missing.
[[nodiscard]] shard_values<row_store> assemble(const shard_layout& layout, std::vector<image> parts);

}  // namespace troupe
