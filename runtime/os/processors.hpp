#pragma once

#include <filesystem>
#include <optional>

namespace troupe {

/// The tightest CPU quota of this process's cgroup and its ancestors, in processors, rounded up. `root`
/// stands for "/".
[[nodiscard]] std::optional<int> cgroup_processors(const std::filesystem::path& root = "/");

/// How many processors this process can keep busy, by its affinity mask and its cgroup.
[[nodiscard]] int usable_processors();

}  // namespace troupe
