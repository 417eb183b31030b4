#pragma once

// A shard's part in a checkpoint. The functions block.

#include <troupe/actors/parameters/placement/shard_layout.hpp>
#include <troupe/runtime/disk.hpp>

namespace troupe {

/// It leaves out the rows of buckets that are not among the pieces.
[[nodiscard]] proto::Saved write_shard(disk& files, const proto::Save& order, const shard_layout& layout,
                                       shard_snapshot copied);

/// Fills `values`, which lists the pieces and has empty tables, from the files of any number of shards. The
/// tables' limits count the rows of the pieces that are `owned`.
void read_shard(disk& files, const shard_layout& layout, const proto::StoredValues& source,
                std::span<const int> owned, shard_values<row_store>& values);

/// The same for what a warm start uses, over the first weights in `values`.
void warm_up_shard(disk& files, const shard_layout& layout, const proto::WarmStart& plan,
                   std::span<const int> owned, shard_values<row_store>& values);

/// The same for a read-only service, from one checkpoint or a safetensors file that has all of the catalog.
void read_served(disk& files, const shard_layout& layout, const std::filesystem::path& place,
                 shard_values<row_store>& values);

}  // namespace troupe
