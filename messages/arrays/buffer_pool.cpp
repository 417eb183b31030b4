#include <troupe/messages/arrays/buffer_pool.hpp>

#include <algorithm>
#include <atomic>
#include <bit>

namespace troupe {

buffer_pool::buffer_pool()
    : allocate_{[](std::int64_t bytes) { return array::allocate({element_type::uint8, {bytes}}); }},
      least_bytes_{256 << 10} {}

array buffer_pool::take(array_spec spec) {
  const std::int64_t bytes = spec.size_bytes();
  std::erase_if(buffers_, [this](buffer& other) {
    return ++other.passed_over > std::max(patience, other.memory->size() >> 10U) ||
           (is_spent_ && is_spent_(*other.memory));
  });
  if (bytes < least_bytes_ || bytes > (std::int64_t{1} << 40)) {
    return array::allocate(std::move(spec));
  }
  const auto is_free = [this](const buffer& other) {
    return other.memory.use_count() == 1 && !(is_away_ && is_away_(*other.memory));
  };
  auto found = std::ranges::find_if(buffers_, [&](const buffer& other) {
    return is_free(other) && other.memory->size() >= bytes && other.memory->size() / 2 <= bytes + 64;
  });
  if (found == buffers_.end()) {
    if (buffers_.size() == most_) {
      const auto spare = std::ranges::find_if(buffers_, is_free);
      if (spare == buffers_.end() && !buffers_.front().memory->writable().on_gpu()) {
        return array::allocate(std::move(spec));
      }
      buffers_.erase(spare != buffers_.end() ? spare : buffers_.begin());
    }
    // With some room, for the next that is a little larger.
    const auto unit = static_cast<std::int64_t>(std::bit_ceil(static_cast<std::uint64_t>(bytes) / 8 + 64));
    found = buffers_.insert(buffers_.end(),
                            {std::make_shared<array>(allocate_((bytes + unit - 1) / unit * unit))});
  }
  std::atomic_thread_fence(std::memory_order_acquire);  // Its last user may have been another thread.
  found->passed_over = 0;
  const array_view& memory = found->memory->writable();
  return array::adopt({memory.writable_data(), std::move(spec), {.on_gpu = memory.on_gpu()}}, found->memory);
}

std::vector<array> carve(std::span<const array_spec> specs,
                         const std::function<array(array_spec)>& allocate) {
  const auto padded = [](const array_spec& spec) { return (spec.size_bytes() + 63) / 64 * 64; };
  std::int64_t bytes = 0;
  for (const array_spec& spec : specs) {
    bytes += padded(spec);
  }
  const auto buffer = std::make_shared<array>(allocate({element_type::uint8, {bytes}}));
  std::byte* next = buffer->writable().writable_data();
  std::vector<array> made;
  for (const array_spec& spec : specs) {
    made.push_back(array::adopt({next, spec, {.on_gpu = buffer->writable().on_gpu()}}, buffer));
    next += padded(spec);
  }
  return made;
}

}  // namespace troupe
