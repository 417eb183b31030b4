#pragma once

#include <troupe/kernels/gpu/driver.hpp>

#include <cublas_v2.h>

namespace troupe::gpu {

/// A cuBLAS handle. Make, use and destroy it with one device current, on one thread at a time.
class cublas {
public:
  /// Loads the library, which takes a while.
  cublas();
  ~cublas();

  cublas(const cublas&) = delete;
  cublas& operator=(const cublas&) = delete;

  void multiply(const matrix_product& work, cudaStream_t stream) const;

private:
  cublasHandle_t handle_ = nullptr;
};

}  // namespace troupe::gpu
