#include <troupe/kernels/gpu/batch.hpp>

#include <algorithm>
#include <utility>

namespace troupe::gpu {

// Ranges that overlap become one. That can only end a batch sooner than it had to.
bool batch::claim(const memory_access& access) {
  claimed_range own{access.start, jobs_, access.writes};
  const std::byte* end = access.end;
  // Tensors mostly come in the order of their addresses.
  auto next = claims_.empty() || claims_.rbegin()->first <= own.start ? claims_.end()
                                                                      : claims_.upper_bound(own.start);
  for (; next != claims_.end() && next->second.start < end; next = claims_.erase(next)) {
    const claimed_range& other = next->second;
    own = {std::min(own.start, other.start), std::min(own.job, other.job), own.written || other.written};
    end = std::max(end, next->first);
    if (own.written && own.job != jobs_) {
      return false;
    }
  }
  claims_.insert(next, {end, own});
  return true;
}

template <class Kernel, class Job>
bool batch::append(const Kernel& kernel, Job job, footprint touched) {
  if (tiles_ >= enough_tiles ||
      !std::ranges::all_of(touched, [this](const memory_access& access) { return claim(access); })) {
    return false;
  }
  kernel_ = kernel;
  job.first_tile = std::exchange(tiles_, tiles_ + job.elements.tiles(pack_bytes / size_of(kernel.type)));
  ++jobs_;
  const byte_range bytes = std::as_bytes(std::span{&job, 1});
  table_.insert(table_.end(), bytes.begin(), bytes.end());
  return true;
}

bool batch::try_add(const update_launch& kernel, const update_job& job, footprint touched) {
  const auto* own = std::get_if<update_launch>(&kernel_);
  return (empty() || (own != nullptr && own->rule == kernel.rule && own->type == kernel.type)) &&
         append(kernel, job, touched);
}

bool batch::try_add(const reduce_launch& kernel, const reduce_job& job, footprint touched) {
  const auto* own = std::get_if<reduce_launch>(&kernel_);
  return (empty() || (own != nullptr && own->op == kernel.op && own->type == kernel.type &&
                      own->widens == kernel.widens)) &&
         append(kernel, job, touched);
}

void batch::clear() noexcept {
  table_.clear();
  jobs_ = 0;
  tiles_ = 0;
  claims_.clear();
}

launch batch::launch_with(const void* address) const {
  return std::visit(
      [&](auto whole) -> launch {
        whole.jobs = static_cast<decltype(whole.jobs)>(address);
        whole.job_count = jobs_;
        whole.tiles = tiles_;
        return whole;
      },
      kernel_);
}

}  // namespace troupe::gpu
