#pragma once

// A checkpoint's list of contents. docs/checkpoints.md states the format.

#include <troupe/actors/checkpoints/format/safetensors.hpp>

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace troupe {

/// What a run's result depends on, by name, in words.
using run_settings = std::map<std::string, std::string>;

struct manifest {
  static constexpr std::string_view file_name = "manifest.json";
  static constexpr std::string_view state_file = "state.safetensors";
  static constexpr int format_version = 2;  ///< Each has only added to the one before.

  struct entry {
    std::string name;
    array_spec spec;  ///< A table's is that of the matrix of its stored rows.
    std::int64_t version = 0;
  };

  std::int64_t step = 0;
  std::int64_t slices = 0;
  run_settings settings;
  std::vector<entry> parameters;
  std::vector<entry> tables;
  std::map<std::string, file_digest> files;

  /// All files but the state's. Some may be those of earlier checkpoints.
  [[nodiscard]] std::vector<std::string> shard_files(const std::filesystem::path& folder) const;

  [[nodiscard]] std::string encode() const;

  /// Throws `errc::invalid_state` if it is whole but of a later format, and another error if it is damaged.
  [[nodiscard]] static manifest decode(std::string_view text);
  /// The same from a checkpoint's folder. It blocks.
  [[nodiscard]] static manifest read(disk& files, const std::filesystem::path& own_folder);
};

/// Whether that is one checkpoint, whole or not, rather than the folder that holds some.
[[nodiscard]] inline bool is_checkpoint(disk& files, const std::filesystem::path& place) {
  return files.exists(place / manifest::file_name) || files.exists(place / manifest::state_file);
}

/// Throws, naming the settings, if those of a checkpoint and those of this run differ.
void check_same_settings(const run_settings& stored, const run_settings& wanted);

}  // namespace troupe
