#pragma once

// The few things for which CUDA's runtime will not do, because it makes a context on GPU 0 for any thread
// that has none.

#include <troupe/kernels/cuda/shared_library.hpp>

#include <cuda.h>

#include <array>
#include <optional>

namespace troupe::gpu {

class driver_api {
public:
  [[nodiscard]] static const driver_api& loaded() {
    static const driver_api api;
    return api;
  }

  [[nodiscard]] CUcontext current_context() const {
    CUcontext context = nullptr;
    check(get_context_(&context), "cuCtxGetCurrent");
    return context;
  }

  /// If that context has gone bad, its owner's next call says so.
  void restore_context(CUcontext context) const noexcept { std::ignore = set_context_(context); }

  /// The GPU in whose memory an address is.
  [[nodiscard]] std::optional<int> owner_of(const void* address) const {
    unsigned type = 0;
    int ordinal = -1;
    std::array attributes{CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
    std::array<void*, 2> values{&type, &ordinal};
    check(get_attributes_(2, attributes.data(), values.data(), reinterpret_cast<CUdeviceptr>(address)),
          "cuPointerGetAttributes");
    return type == CU_MEMORYTYPE_DEVICE ? std::optional{ordinal} : std::nullopt;
  }

private:
  static void check(CUresult status, std::string_view call) {
    if (status != CUDA_SUCCESS) {
      fail(errc::system, "{}: error {}", call, static_cast<int>(status));
    }
  }

  shared_library library_{"libcuda.so.1"};
  decltype(&cuCtxGetCurrent) get_context_ = library_.find<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent");
  decltype(&cuCtxSetCurrent) set_context_ = library_.find<decltype(cuCtxSetCurrent)>("cuCtxSetCurrent");
  decltype(&cuPointerGetAttributes) get_attributes_ =
      library_.find<decltype(cuPointerGetAttributes)>("cuPointerGetAttributes");
};

/// Gives the calling thread its context back, since the caller may use CUDA too.
class context_restorer {
public:
  context_restorer() = default;
  ~context_restorer() { driver_api::loaded().restore_context(outer_); }

  context_restorer(const context_restorer&) = delete;
  context_restorer& operator=(const context_restorer&) = delete;

private:
  CUcontext outer_ = driver_api::loaded().current_context();
};

}  // namespace troupe::gpu
