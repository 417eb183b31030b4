#pragma once

#include <troupe/cli/train/train.pb.h>
#include <troupe/messages/array.hpp>
#include <troupe/runtime/disk.hpp>

#include <filesystem>

namespace troupe::cli {

/// Throws unless `save_safetensors` can be expected to work, so that a run does not train for nothing.
void check_can_save(const std::filesystem::path& file);

/// Writes a model's float32 weights, which lie one parameter after another. An older file is replaced only by
/// a whole new one.
void save_safetensors(disk& files, const std::filesystem::path& file, const proto::Model& model,
                      const array& weights);

}  // namespace troupe::cli
