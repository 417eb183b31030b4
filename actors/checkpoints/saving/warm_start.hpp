#pragma once

// A new run that takes what fits from other weights. Both functions block, and only read.

#include <troupe/actors/parameters/placement/catalog.hpp>
#include <troupe/runtime/disk.hpp>

namespace troupe {

/// The safetensors file that `given` is, or the newest whole checkpoint that it is or holds.
[[nodiscard]] std::filesystem::path locate_weights(disk& files, const std::filesystem::path& given);

/// Locates the source, and says what does not match. Throws if nothing does.
[[nodiscard]] proto::WarmStart plan_warm_start(disk& files, proto::WarmStart given, const catalog& wanted);

}  // namespace troupe
