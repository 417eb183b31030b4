#pragma once

#include <troupe/kernels/gpu/launch.hpp>

#include <cuda_runtime_api.h>

namespace troupe::gpu {

/// Queues the kernel on a stream of the current device.
[[nodiscard]] cudaError_t launch_grid(const launch& work, cudaStream_t stream);

}  // namespace troupe::gpu
