#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

namespace troupe {

/// The tightest CPU quota of this process's cgroup and its ancestors, in processors, rounded up. `root`
/// stands for "/".
[[nodiscard]] std::optional<int> cgroup_processors(const std::filesystem::path& root = "/");

/// The processors that a process may use.
struct processor_set {
  int count = 1;
  std::uint64_t id = 0;      ///< Equal for processes that are bound to the same ones.
  std::optional<int> quota;  ///< Of its cgroup.

  /// How many it can keep busy. `alike` of its host's `processes` have this set, itself included: a scheduler
  /// that has bound each to processors of its own has divided them already.
  [[nodiscard]] int share(int alike, int processes) const;
};

[[nodiscard]] processor_set own_processors();

}  // namespace troupe
