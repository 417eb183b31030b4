#pragma once

#include <troupe/kernels/device_backend.hpp>

#include <memory>

namespace troupe {

/// The host's processors and memory as one device, which uses up to `threads` threads for large work.
[[nodiscard]] std::unique_ptr<device_backend> make_cpu_backend(int threads);

}  // namespace troupe
