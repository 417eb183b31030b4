#include <troupe/runtime/os/processors.hpp>

#include <sched.h>

#include <algorithm>
#include <cstdint>
#include <fstream>
#include <string>
#include <thread>

namespace troupe {
namespace {

/// Reads the quota of one cgroup, of version 2 or 1. "max" and -1 mean none.
std::optional<int> quota_in(const std::filesystem::path& folder) {
  std::int64_t quota = 0;
  std::int64_t period = 0;
  if (std::ifstream both{folder / "cpu.max"}) {
    both >> quota >> period;
  } else {
    std::ifstream{folder / "cpu.cfs_quota_us"} >> quota;
    std::ifstream{folder / "cpu.cfs_period_us"} >> period;
  }
  if (quota <= 0 || period <= 0) {
    return std::nullopt;
  }
  return static_cast<int>((quota + period - 1) / period);
}

}  // namespace

std::optional<int> cgroup_processors(const std::filesystem::path& root) {
  std::optional<int> tightest;
  std::ifstream memberships{root / "proc/self/cgroup"};
  std::string number;
  std::string controllers;
  std::string group;
  while (std::getline(memberships, number, ':') && std::getline(memberships, controllers, ':') &&
         std::getline(memberships, group)) {
    if (!controllers.empty() && ("," + controllers + ",").find(",cpu,") == std::string::npos) {
      continue;
    }
    std::filesystem::path folder = root / "sys/fs/cgroup";
    for (const auto& part : std::filesystem::path{std::string{"./"}.append(controllers).append(group)}) {
      folder /= part;
      if (const auto quota = quota_in(folder)) {
        tightest = std::min(*quota, tightest.value_or(*quota));
      }
    }
  }
  return tightest;
}

int processor_set::share(int alike, int processes) const {
  const int bound = count / std::max(alike, 1);
  return std::max(1, quota ? std::min(bound, *quota / std::max(processes, 1)) : bound);
}

processor_set own_processors() {
  cpu_set_t mask;
  if (sched_getaffinity(0, sizeof mask, &mask) != 0) {
    return {static_cast<int>(std::thread::hardware_concurrency()), 0, cgroup_processors()};
  }
  const std::string_view bits{reinterpret_cast<const char*>(&mask), sizeof mask};
  return {CPU_COUNT(&mask), std::hash<std::string_view>{}(bits), cgroup_processors()};
}

}  // namespace troupe
