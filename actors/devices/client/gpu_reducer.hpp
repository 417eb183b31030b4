#pragma once

#include <troupe/actors/devices/client/array_copier.hpp>
#include <troupe/kernels/reduce_op.hpp>

namespace troupe {

/// Lists of one length, on the reducer's GPU or on the host. Each has `type`, or its partial type if it is a
/// partial result. All are lent until the reduction has ended.
struct gpu_reduction {
  reduce_op op = reduce_op::sum;
  element_type type;
  std::vector<array> terms;
  std::vector<std::int64_t> positions;  ///< Of the terms in the fixed tree. Empty means 0, 1, 2 and so on.
  std::int64_t divisor = 0;             ///< Of an average. 0 means the number of terms.
  std::vector<array> outputs;           ///< Each gets the result. One on the GPU may be a term.
};

/// Has a GPU's actor carry out reductions, in the order that they are started. Nothing here blocks, so actors
/// may call it.
class gpu_reducer {
public:
  gpu_reducer(array_copier carrier, int gpu) : carrier_{std::move(carrier)}, gpu_{gpu} {}

  /// `on_end` runs on the node's loop.
  void start(const gpu_reduction& work, std::function<void(const result<void>&)> on_end = nullptr);

  /// Ready when the GPU has done with all that was started. It has the first failure since the last call,
  /// whose future it replaces.
  [[nodiscard]] future<void> idle() const;

private:
  struct backlog {
    int running = 0;
    result<void> outcome;
    std::optional<promise<>> waiting;
  };

  array_copier carrier_;
  int gpu_;
  std::optional<device> device_;
  std::shared_ptr<backlog> backlog_ = std::make_shared<backlog>();
};

}  // namespace troupe
