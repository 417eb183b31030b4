#pragma once

#include <troupe/messages/array.hpp>
#include <troupe/runtime/os/descriptor.hpp>

#include <cstdint>
#include <filesystem>

namespace troupe::cli {

/// An array in shared memory, so that all workers of a host read one copy.
struct table {
  descriptor file;
  array values;

  /// Maps a table's file.
  [[nodiscard]] static table open(descriptor file, array_spec spec, bool writable = false);
};

struct samples {
  table features;  ///< [count, width] of float32, or of uint8 that stand for 0 to 1.
  table labels;    ///< [count] of int64.

  [[nodiscard]] std::int64_t count() const { return labels.values.size(); }
  [[nodiscard]] std::int64_t width() const { return features.values.shape().at(1); }
};

struct dataset {
  samples train;
  samples test;
  std::int64_t classes = 0;
};

/// Reads the four arrays of a folder or an NPZ file. Errors name the file and the cause. It warns of a test
/// set that may not fit the training set.
[[nodiscard]] dataset load_dataset(const std::filesystem::path& place);

}  // namespace troupe::cli
