#pragma once

// Memory that goes back to its pool with its last pointer, on whichever thread.

#include <troupe/kernels/gpu/driver.hpp>

#include <mutex>
#include <utility>
#include <vector>

namespace troupe::gpu {

/// A GPU's memory, and the stream on which it is used.
class device_pool : public std::enable_shared_from_this<device_pool> {
public:
  explicit device_pool(std::shared_ptr<driver> card)
      : card_{std::move(card)}, stream_{card_->make_stream()} {}
  ~device_pool();

  device_pool(const device_pool&) = delete;
  device_pool& operator=(const device_pool&) = delete;

  [[nodiscard]] stream_id stream() const noexcept { return stream_; }

  /// It may be used from this point of `first_user` on.
  [[nodiscard]] std::shared_ptr<void> allocate(std::int64_t bytes, stream_id first_user);

  /// This one blocks, and frees without `collect`. Use it only where the stream is never busy for long.
  [[nodiscard]] std::shared_ptr<void> allocate_apart(std::int64_t bytes);

  /// Frees, in the order of the stream, what has come back. So all its uses must be queued by now.
  void collect() noexcept;

private:
  std::shared_ptr<driver> card_;
  stream_id stream_;
  std::mutex mutex_;
  std::vector<void*> returned_;
};

/// Pinning is slow, so buffers are kept, up to twice the most bytes that have been in use at once. No copy
/// may be under way when one comes back.
class pinned_pool : public std::enable_shared_from_this<pinned_pool> {
public:
  explicit pinned_pool(std::shared_ptr<driver> card) : card_{std::move(card)} {}
  ~pinned_pool();

  pinned_pool(const pinned_pool&) = delete;
  pinned_pool& operator=(const pinned_pool&) = delete;

  [[nodiscard]] std::shared_ptr<std::byte> take(std::int64_t bytes);

private:
  struct buffer {
    std::byte* start;
    std::int64_t bytes;
  };

  [[nodiscard]] buffer make(std::int64_t bytes);

  std::shared_ptr<driver> card_;
  std::mutex mutex_;
  std::vector<buffer> spares_;  // Oldest first.
  std::int64_t held_ = 0;
  std::int64_t in_use_ = 0;
  std::int64_t peak_ = 0;
};

}  // namespace troupe::gpu
