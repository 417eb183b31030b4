#pragma once

#include <troupe/kernels/gpu/launch.hpp>

#include <map>
#include <span>
#include <vector>

namespace troupe::gpu {

using byte_range = std::span<const std::byte>;

/// The memory that one job reads, and that it writes.
struct footprint {
  std::vector<byte_range> reads;
  std::vector<byte_range> writes;
};

/// Consecutive updates or reductions that can share a launch: they have one kernel, and none touches what
/// another writes. The launches given to it only say which kernel.
class batch {
public:
  [[nodiscard]] bool empty() const noexcept { return tiles_ == 0; }

  /// Whether holding it back any longer would only keep the GPU idle.
  [[nodiscard]] bool is_large() const noexcept { return tiles_ >= 8192; }

  [[nodiscard]] bool admits(const update_launch& kernel, const footprint& touched) const;
  [[nodiscard]] bool admits(const reduce_launch& kernel, const footprint& touched) const;

  void add(const update_launch& kernel, update_job job, const footprint& touched);
  void add(const reduce_launch& kernel, reduce_job job, const footprint& touched);

  /// The table of jobs, and the launch once that is at `address` on the GPU.
  [[nodiscard]] byte_range table() const noexcept { return table_; }
  [[nodiscard]] launch launch_with(const void* address) const;

private:
  class address_set {
  public:
    void add(byte_range range);
    [[nodiscard]] bool overlaps(byte_range range) const;

  private:
    std::map<const std::byte*, const std::byte*> ends_;  // Of ranges that are apart, by their starts.
  };

  template <class Job>
  void append(Job job, element_type type, const footprint& touched);
  [[nodiscard]] bool is_independent(const footprint& touched) const;

  std::variant<update_launch, reduce_launch> kernel_;
  std::vector<std::byte> table_;
  std::int64_t jobs_ = 0;
  std::int64_t tiles_ = 0;
  address_set read_;
  address_set written_;
};

}  // namespace troupe::gpu
