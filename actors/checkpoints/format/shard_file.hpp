#pragma once

// A shard's part in a checkpoint. Both functions block.

#include <troupe/actors/parameters/placement/shard_layout.hpp>
#include <troupe/runtime/disk.hpp>

namespace troupe {

[[nodiscard]] proto::Saved write_shard(disk& files, const std::filesystem::path& file,
                                       const shard_layout& layout, const shard_values<row_pages>& snapshot);

/// Picks what belongs to this shard out of the files of any number of shards.
[[nodiscard]] shard_values<row_store> read_shard(disk& files, const shard_layout& layout,
                                                 const proto::Stage& source);

}  // namespace troupe
