#pragma once

// What a read-only service shows. The functions block, take no lock and write nothing.

#include <troupe/actors/parameters/client/shard_set.hpp>

namespace troupe {

struct served_model {
  std::filesystem::path place;  ///< One checkpoint, or a safetensors file.
  std::int64_t step;
  proto::Catalog contents;
  array state;  ///< The user's.
};

/// Whether that is a file, a training run's checkpoint, or a folder whose newest checkpoint is one.
[[nodiscard]] bool is_only_for_reading(disk& files, const std::filesystem::path& given);

/// The newest whole checkpoint there, or the file.
[[nodiscard]] served_model open_served(disk& files, const std::filesystem::path& given,
                                       const operator_registry& operators);

/// Whether that is a folder with a checkpoint after this step. It only lists names.
[[nodiscard]] bool has_newer(disk& files, const std::filesystem::path& given, std::int64_t step);

/// Throws unless `stored` has each of the parameters and tables, with its shape.
void check_has_all(const served_model& stored, const proto::Catalog& wanted);

}  // namespace troupe
