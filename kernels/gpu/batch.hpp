#pragma once

#include <troupe/kernels/gpu/launch.hpp>

#include <absl/container/btree_map.h>

#include <span>
#include <vector>

namespace troupe::gpu {

using byte_range = std::span<const std::byte>;

struct memory_access {
  const std::byte* start;
  const std::byte* end;
  bool writes;
};

/// The memory that one job reads or writes.
using footprint = std::span<const memory_access>;

/// Consecutive updates or reductions that can share a launch: they have one kernel, and none touches what
/// another writes. The launches given to it only say which kernel.
class batch {
public:
  [[nodiscard]] bool empty() const noexcept { return tiles_ == 0; }

  /// False if the job cannot join, or if holding the batch back any longer would only keep the GPU idle. The
  /// batch must then be launched.
  [[nodiscard]] bool try_add(const update_launch& kernel, const update_job& job, footprint touched);
  [[nodiscard]] bool try_add(const reduce_launch& kernel, const reduce_job& job, footprint touched);

  /// The table of jobs, and the launch once that is at `address` on the GPU.
  [[nodiscard]] byte_range table() const noexcept { return table_; }
  [[nodiscard]] launch launch_with(const void* address) const;

  /// Keeps the table's memory, since new pages would cost more than filling them.
  void clear() noexcept;

private:
  static constexpr std::int64_t enough_tiles = 32768;

  struct claimed_range {
    const std::byte* start;
    std::int32_t job;  ///< The first that touches it.
    bool written;
  };

  template <class Kernel, class Job>
  [[nodiscard]] bool append(const Kernel& kernel, Job job, footprint touched);
  [[nodiscard]] bool claim(const memory_access& access);

  std::variant<update_launch, reduce_launch> kernel_;
  std::vector<std::byte> table_;
  std::int32_t jobs_ = 0;
  std::int64_t tiles_ = 0;
  absl::btree_map<const std::byte*, claimed_range> claims_;  // Ranges that are apart, by their ends.
};

}  // namespace troupe::gpu
