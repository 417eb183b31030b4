#pragma once

#include <troupe/kernels/gpu/pools.hpp>

#include <span>

namespace troupe::gpu {

struct download {
  const std::byte* source;
  std::span<std::byte> target;
};

/// Carries bytes between ordinary host memory and a GPU, on a stream of its own, through a ring of pinned
/// chunks. The host fills or empties one chunk while the GPU works on the others. Small copies share a chunk.
class pinned_copy_ring {
public:
  pinned_copy_ring(std::shared_ptr<driver> card, std::shared_ptr<pinned_pool> pinned);
  ~pinned_copy_ring();

  pinned_copy_ring(const pinned_copy_ring&) = delete;
  pinned_copy_ring& operator=(const pinned_copy_ring&) = delete;

  [[nodiscard]] stream_id stream() const noexcept { return stream_; }

  /// Returns when `source` has been read. The rest is queued.
  void upload(std::span<const std::byte> source, std::byte* target);

  /// Returns when all has arrived.
  void fetch(std::span<const download> downloads);

  /// From when this returns, `fetch` writes to nobody's memory. Unlike the rest, any thread may call these
  /// two.
  void abandon();

private:
  struct chunk {
    std::shared_ptr<std::byte> memory;
    std::int64_t used = 0;
    event copied;  // Set once the chunk is closed.
    std::vector<download> arriving;
  };

  /// At most `bytes` of the current chunk, or of the next.
  [[nodiscard]] std::span<std::byte> take_room(std::size_t bytes);
  void turn();

  std::shared_ptr<driver> card_;
  std::shared_ptr<pinned_pool> pinned_;
  stream_id stream_;
  std::array<chunk, 4> ring_;
  std::size_t current_ = 0;
  std::mutex fetching_;
  bool abandoned_ = false;
};

}  // namespace troupe::gpu
