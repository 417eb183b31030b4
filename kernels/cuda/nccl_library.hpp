#pragma once

#include <troupe/kernels/gpu/nccl.hpp>

#include <functional>

namespace troupe::gpu {

/// The NCCL that the process has loaded already, such as PyTorch's, or else the system's. `on_card` calls its
/// argument with the card current.
[[nodiscard]] std::unique_ptr<nccl> load_nccl_library(
    std::function<void(const std::function<void()>&)> on_card);

}  // namespace troupe::gpu
