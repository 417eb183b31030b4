// The only file that nvcc sees. It makes a kernel of each body.

#include <troupe/kernels/cuda/grid.hpp>
#include <troupe/kernels/gpu/bodies/select.hpp>

#include <limits>

namespace troupe::gpu {
namespace {

// With __launch_bounds__, the assembler would spill registers to fit in more blocks.
template <class Body>
__global__ void kernel(const __grid_constant__ Body body) {
  body(blockIdx.x, static_cast<int>(threadIdx.x));
}

struct launcher {
  cudaStream_t stream;
  cudaError_t* status;

  template <class Body>
  void operator()(Body body) const {
    void* argument = &body;
    // That many blocks would cover at least 1 TiB.
    *status = body.blocks() > std::numeric_limits<int>::max()
                  ? cudaErrorInvalidConfiguration
                  : cudaLaunchKernel(kernel<Body>, static_cast<unsigned>(body.blocks()), block_threads,
                                     &argument, 0, stream);
  }
};

}  // namespace

cudaError_t launch_grid(const launch& work, cudaStream_t stream) {
  cudaError_t status = cudaErrorInvalidValue;
  std::visit(body_selector<launcher>{{stream, &status}}, work);
  return status;
}

}  // namespace troupe::gpu
