#pragma once

#include <troupe/kernels/gpu/launch.hpp>

#include <optional>

namespace troupe::gpu {

/// Runs a kernel's body for each thread of its grid, or of one block, on addresses of the host.
void run_on_host(const launch& work, std::optional<std::int64_t> only_block = std::nullopt);

}  // namespace troupe::gpu
