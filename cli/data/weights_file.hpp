#pragma once

#include <troupe/actors/checkpoints/format/safetensors.hpp>

#include <filesystem>

namespace troupe::cli {

/// Throws unless `save_weights` can be expected to work, so that a run does not train for nothing.
void check_can_save(const std::filesystem::path& file);

/// Writes a safetensors file where the user asked. An older file is replaced only by a whole new one.
void save_weights(const std::filesystem::path& file, std::vector<tensor_source> tensors,
                  const tensor_metadata& metadata = {});

}  // namespace troupe::cli
