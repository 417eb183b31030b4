#include <troupe/kernels/gpu/batch.hpp>

#include <algorithm>
#include <utility>

namespace troupe::gpu {

void batch::address_set::add(byte_range range) {
  const std::byte* start = range.data();
  const std::byte* end = start + range.size();
  auto next = ends_.upper_bound(end);
  while (next != ends_.begin() && std::prev(next)->second >= start) {
    start = std::min(start, std::prev(next)->first);
    end = std::max(end, std::prev(next)->second);
    ends_.erase(std::prev(next));
  }
  ends_.emplace_hint(next, start, end);
}

bool batch::address_set::overlaps(byte_range range) const {
  const auto next = ends_.lower_bound(range.data() + range.size());
  return next != ends_.begin() && std::prev(next)->second > range.data();
}

bool batch::is_independent(const footprint& touched) const {
  return std::ranges::none_of(touched.reads, [this](byte_range range) { return written_.overlaps(range); }) &&
         std::ranges::none_of(touched.writes, [this](byte_range range) {
           return written_.overlaps(range) || read_.overlaps(range);
         });
}

bool batch::admits(const update_launch& kernel, const footprint& touched) const {
  const auto* own = std::get_if<update_launch>(&kernel_);
  return own != nullptr && own->rule == kernel.rule && own->type == kernel.type && is_independent(touched);
}

bool batch::admits(const reduce_launch& kernel, const footprint& touched) const {
  const auto* own = std::get_if<reduce_launch>(&kernel_);
  return own != nullptr && own->op == kernel.op && own->type == kernel.type && own->widens == kernel.widens &&
         is_independent(touched);
}

template <class Job>
void batch::append(Job job, element_type type, const footprint& touched) {
  job.first_tile = std::exchange(tiles_, tiles_ + job.elements.tiles(pack_bytes / size_of(type)));
  ++jobs_;
  const byte_range bytes = std::as_bytes(std::span{&job, 1});
  table_.insert(table_.end(), bytes.begin(), bytes.end());
  std::ranges::for_each(touched.reads, [this](byte_range range) { read_.add(range); });
  std::ranges::for_each(touched.writes, [this](byte_range range) { written_.add(range); });
}

void batch::add(const update_launch& kernel, update_job job, const footprint& touched) {
  kernel_ = kernel;
  append(job, kernel.type, touched);
}

void batch::add(const reduce_launch& kernel, reduce_job job, const footprint& touched) {
  kernel_ = kernel;
  append(job, kernel.type, touched);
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
