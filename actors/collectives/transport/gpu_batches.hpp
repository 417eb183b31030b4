#pragma once

#include <troupe/actors/devices/client/gpu_reducer.hpp>
#include <troupe/messages/arrays/buffer_pool.hpp>

#include <deque>

namespace troupe {

class gpu_staging;
struct flow_stage;
struct signature;

/// A stage's reduction, where the caller's input is on a GPU. The other ranks' chunks gather on the host,
/// and each *batch* of them is one message to the GPU's actor, which reads the caller's own term in place.
/// One batch fills while the one before is reduced and handed on.
class gpu_batches {
public:
  /// `whole` is the stage as it would be on the host. A chunk has `chunk_size` elements.
  gpu_batches(gpu_staging& staging, buffer_pool& buffers, const signature& call, const flow_stage& whole,
              int self, int ranks, std::int64_t chunk_size);

  /// Whether the GPU writes the result to the caller's output itself.
  [[nodiscard]] bool delivers() const noexcept { return delivers_; }

  [[nodiscard]] bool has_room() const noexcept { return filling_ || batches_.size() < 2; }

  /// Copies the next chunk of each inlet. That of the caller's own is ignored.
  void gather(std::span<const std::byte* const> terms, std::int64_t count);

  /// Starts the batch, if it is full. Call it once the chunks have been found to be valid.
  void start_if_full();

  /// Throws if the GPU has failed.
  [[nodiscard]] bool has_result() const;

  /// The next chunk of the result, on the host. Null if nothing needs it there.
  [[nodiscard]] const std::byte* result_chunk() const;
  void drop_result_chunk();

private:
  struct batch {
    std::int64_t first;
    std::int64_t count;
    gpu_reduction work;
    std::shared_ptr<std::optional<result<void>>> outcome = std::make_shared<std::optional<result<void>>>();
  };

  void open_batch();

  gpu_staging& staging_;
  buffer_pool& buffers_;
  gpu_reduction model_;  // Its arrays are empty, and give the types.
  std::size_t own_term_ = 0;
  std::int64_t source_first_;
  std::int64_t target_first_;
  std::int64_t count_;
  std::int64_t chunk_size_;
  std::int64_t batch_size_;
  bool delivers_;
  bool downloads_;

  std::deque<batch> batches_;
  bool filling_ = false;  // The last batch has not been started.
  std::int64_t gathered_ = 0;
  std::int64_t dropped_ = 0;
};

}  // namespace troupe
