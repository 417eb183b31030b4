#pragma once

#include <troupe/kernels/gpu/driver.hpp>

#include <span>

namespace troupe::gpu {

/// The calls of NCCL that Troupe makes, for one card. Every communicator is non-blocking, so that it can be
/// aborted at any time. One thread may call at a time, and failures throw.
class nccl {
public:
  using handle = void*;

  virtual ~nccl() = default;

  [[nodiscard]] virtual std::string unique_id() = 0;
  [[nodiscard]] virtual handle init_rank(const std::string& id, int rank, int ranks) = 0;

  /// Whether the last call has taken effect: the communicator is made, or the group is in its stream. Until
  /// then only `abort` may be called. It also throws if the network has failed.
  [[nodiscard]] virtual bool is_settled(handle communicator) = 0;

  virtual void group_start() = 0;
  virtual void group_end() = 0;
  /// These hold their stream until the peer has reached the other. Those of a pair match in order.
  virtual void send(handle communicator, std::span<const std::byte> memory, int peer, stream_id stream) = 0;
  virtual void receive(handle communicator, std::span<std::byte> memory, int peer, stream_id stream) = 0;

  /// Ends its kernels, and frees it.
  virtual void abort(handle communicator) noexcept = 0;

  /// Between two polls.
  virtual void pause() = 0;
};

}  // namespace troupe::gpu
