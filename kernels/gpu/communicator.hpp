#pragma once

#include <troupe/kernels/gpu/nccl.hpp>
#include <troupe/messages/array.hpp>

#include <functional>

namespace troupe::gpu {

/// One rank of an NCCL communicator, with a stream of its own. It only sends and receives. One thread may use
/// it at a time. Any failure aborts it, so that none of its kernels is left when a function throws.
class communicator {
public:
  /// Starts to join. `id` is what `nccl::unique_id` has given to any one rank.
  communicator(std::shared_ptr<driver> card, const std::string& id, int rank, int ranks);
  ~communicator();

  communicator(const communicator&) = delete;
  communicator& operator=(const communicator&) = delete;

  /// Whether all ranks have joined.
  [[nodiscard]] bool is_formed();

  /// Returns when this side is done with the arrays. Meanwhile it calls `check`, which may throw to give up.
  void transfer(int peer, bool sends, std::span<const array> arrays, const std::function<void()>& check);

private:
  template <class Work>
  auto or_abort(const Work& work);
  void abort() noexcept;

  std::shared_ptr<driver> card_;
  std::unique_ptr<nccl> calls_;
  stream_id stream_;
  nccl::handle handle_ = nullptr;
};

}  // namespace troupe::gpu
