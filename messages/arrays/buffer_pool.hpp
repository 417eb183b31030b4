#pragma once

#include <troupe/messages/array.hpp>

#include <functional>
#include <memory>
#include <vector>

namespace troupe {

/// Buffers that come back for use when their last array has gone, on whichever thread. New memory would cost
/// a fault for each page, and shared memory a mapping in the peer.
class buffer_pool {
public:
  static constexpr std::size_t max_buffers = 8;

  /// For ordinary memory. Arrays that are small enough for malloc to reuse bypass it.
  buffer_pool();
  explicit buffer_pool(std::size_t most) : buffer_pool{} { most_ = most; }

  /// `allocate` makes a buffer of that many bytes. One that `is_spent` is given up when it has come back.
  explicit buffer_pool(std::function<array(std::int64_t)> allocate,
                       std::function<bool(const array&)> is_spent = {}, std::size_t most = max_buffers)
      : allocate_{std::move(allocate)}, is_spent_{std::move(is_spent)}, most_{most} {}

  /// Keeps `most` buffers. One that `is_away` is still in use, though its last array has gone.
  buffer_pool(std::function<array(std::int64_t)> allocate, std::size_t most,
              std::function<bool(const array&)> is_away)
      : allocate_{std::move(allocate)}, is_away_{std::move(is_away)}, most_{most} {}

  /// An array with any contents. While all buffers are in use, it is ordinary memory, or new memory on their
  /// GPU.
  [[nodiscard]] array take(array_spec spec);

  /// Gives up the buffers, so that none is used again.
  void clear() noexcept { buffers_.clear(); }

private:
  /// A buffer that this many requests in a row did not fit is given up. One above 256 KiB, which costs
  /// more to make again, lasts a request for each KiB.
  static constexpr std::int64_t patience = 256;

  struct buffer {
    std::shared_ptr<array> memory;
    std::int64_t passed_over = 0;
  };

  std::function<array(std::int64_t)> allocate_;
  std::function<bool(const array&)> is_spent_;
  std::function<bool(const array&)> is_away_;
  std::size_t most_ = max_buffers;
  std::int64_t least_bytes_ = 1;
  std::vector<buffer> buffers_;
};

/// An array for each spec, all in the one list of bytes that `allocate` gives, which may be on a GPU.
[[nodiscard]] std::vector<array> carve(std::span<const array_spec> specs,
                                       const std::function<array(array_spec)>& allocate);

}  // namespace troupe
