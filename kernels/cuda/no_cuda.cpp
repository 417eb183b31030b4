#include <troupe/kernels/gpu/driver.hpp>
#include <troupe/messages/text/fail.hpp>

namespace troupe::gpu {

std::vector<std::shared_ptr<driver>> find_gpus() {
  fail(errc::not_found, "this build has no CUDA support: nvcc was not found, or TROUPE_CUDA was off");
}

}  // namespace troupe::gpu
