#pragma once

#include <troupe/cli/data/array_source.hpp>

#include <array>
#include <filesystem>

namespace troupe::cli {

/// Training features and labels, then test features and labels.
using data_files = std::array<array_location, 4>;

/// In a folder, or in one NPZ file. Throws if one is missing, or if two could be meant.
[[nodiscard]] data_files find_data_files(const std::filesystem::path& place);

}  // namespace troupe::cli
