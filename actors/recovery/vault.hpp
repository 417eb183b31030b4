#pragma once

#include <troupe/actors/recovery/image.hpp>

#include <compare>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

namespace troupe {

struct snapshot_id {
  std::int64_t generation = 0;
  std::int64_t step = 0;

  auto operator<=>(const snapshot_id&) const = default;
};

[[nodiscard]] inline snapshot_id from_proto(const proto::SnapshotId& wire) {
  return {wire.generation(), wire.step()};
}

[[nodiscard]] inline proto::SnapshotId to_proto(const snapshot_id& id) {
  proto::SnapshotId wire;
  wire.set_generation(id.generation);
  wire.set_step(id.step);
  return wire;
}

/// One node's parts of at most two snapshots: the one that is committed, and the one that is under way. It
/// has its own shard's part, and copies of other shards' parts.
///
/// Dense values are copied whole. A table is not: the shard's own part is a mark in its live rows, and a copy
/// is one set of rows, with the changes that make it the next snapshot's.
class vault {
public:
  /// One shard's part of the snapshot that the vault went back to.
  struct part {
    image dense;
    std::vector<row_pages> rows;
  };

  /// Takes the shard's own part, and gives what its backup needs: only the changed rows, if that is the node
  /// which has the snapshot before. `backup` is 0 for none.
  [[nodiscard]] message<proto::KeepCopy> keep_own(snapshot_id id, const shard_layout& layout,
                                                  const shard_values<row_pages>& values,
                                                  const shared_tables& tables, std::uint64_t backup);
  void keep_copy(const message<proto::KeepCopy>& copy);

  /// Drops the earlier snapshots.
  void commit(snapshot_id id);
  /// Drops all others, and rolls the live rows back.
  void go_back(std::optional<snapshot_id> id);

  /// These follow `go_back`. The first throws if the vault does not have that part.
  [[nodiscard]] part read(int shard) const;
  /// The live tables, if they hold the very rows that a shard of this layout needs. Else null.
  [[nodiscard]] shared_tables tables_for(const shard_layout& layout) const;
  /// What goes with those.
  [[nodiscard]] const image& own_dense() const { return own_.begin()->second.dense; }

private:
  struct own_part {
    int shard;
    int shards;
    std::uint64_t backup;
    image dense;
    shared_tables tables;
    std::vector<std::int64_t> marks;
  };

  struct copied_part {
    image contents;  // Its tables are changes that `rows` does not have yet.
    std::shared_ptr<std::vector<row_pages>> rows;
  };

  std::map<snapshot_id, own_part> own_;
  std::map<std::pair<snapshot_id, int>, copied_part> copies_;  // By snapshot and shard.
};

}  // namespace troupe
