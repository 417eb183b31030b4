#pragma once

#include <troupe/messages/array.hpp>
#include <troupe/messages/error.hpp>

#include <algorithm>
#include <atomic>
#include <bit>
#include <functional>
#include <memory>
#include <vector>

namespace troupe {

/// Large buffers that come back for use when their last array has gone, on whichever thread. New memory would
/// cost a fault for each page, and shared memory a mapping in the peer.
class buffer_pool {
public:
  static constexpr std::size_t max_buffers = 8;

  /// `allocate` makes a buffer of that many bytes.
  explicit buffer_pool(std::function<array(std::int64_t)> allocate) : allocate_{std::move(allocate)} {}

  /// Bytes with any contents. While all buffers are in use, they are ordinary memory.
  [[nodiscard]] array take(std::int64_t bytes) {
    const auto is_free = [](const std::shared_ptr<array>& buffer) { return buffer.use_count() == 1; };
    auto found = std::ranges::find_if(buffers_, [&](const auto& buffer) {
      return is_free(buffer) && buffer->size() >= bytes && buffer->size() / 4 <= bytes;
    });
    if (found == buffers_.end()) {
      found = buffers_.size() < max_buffers ? buffers_.emplace(buffers_.end())
                                            : std::ranges::find_if(buffers_, is_free);
      if (found == buffers_.end()) {
        return array::allocate({element_type::uint8, {bytes}});
      }
      *found = nullptr;
      try {
        // Pages that are never touched cost nothing.
        *found = std::make_shared<array>(
            allocate_(static_cast<std::int64_t>(std::bit_ceil(static_cast<std::uint64_t>(bytes)))));
      } catch (const error&) {
        buffers_.erase(found);
        throw;
      }
    }
    std::atomic_thread_fence(std::memory_order_acquire);
    return array::adopt((*found)->part(0, bytes).writable(), *found);
  }

  /// Gives up the buffers, so that none is used again.
  void clear() noexcept { buffers_.clear(); }

private:
  std::function<array(std::int64_t)> allocate_;
  std::vector<std::shared_ptr<array>> buffers_;
};

}  // namespace troupe
