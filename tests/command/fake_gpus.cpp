// Linked with the command, this takes the place of CUDA.

#include <troupe/kernels/testing/fake_driver.hpp>

std::vector<std::shared_ptr<troupe::gpu::driver>> troupe::gpu::find_gpus() {
  const auto make = [] { return std::make_shared<fake_driver>(fake_driver::traits{.trusted = false}); };
  return {make(), make()};
}
