#pragma once

#include <filesystem>
#include <map>
#include <string>

namespace troupe {

struct checkpoint_options {
  /// Where checkpoints go, and where a start looks for one. Every shard must see it. Empty means none.
  std::filesystem::path folder;

  int keep = 3;

  /// Anything of your own that the result depends on, such as a hash of the data. A checkpoint that was made
  /// with other values is refused.
  std::map<std::string, std::string> settings;
};

/// Other weights for a new run to start from. It only reads them.
struct warm_start {
  /// A folder of checkpoints, one checkpoint, or a safetensors file. Every shard must see it. Empty means
  /// none.
  std::filesystem::path source;
  bool optimizer_state = false;
  bool only_tables = false;  ///< For a loop that reads its other weights itself.
};

}  // namespace troupe
