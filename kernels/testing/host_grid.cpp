#include <troupe/kernels/cpu/ieee_mode.hpp>
#include <troupe/kernels/gpu/bodies/select.hpp>
#include <troupe/kernels/testing/host_grid.hpp>

namespace troupe::gpu {

void run_on_host(const launch& work, std::optional<std::int64_t> only_block) {
  const cpu::ieee_mode mode;
  // Backwards, since a GPU promises no order.
  const auto run = [only_block](const auto& body) {
    for (std::int64_t block = only_block.value_or(body.blocks() - 1); block >= only_block.value_or(0);
         --block) {
      for (int thread = block_threads - 1; thread >= 0; --thread) {
        body(block, thread);
      }
    }
  };
  std::visit(body_selector<decltype(run)>{run}, work);
}

}  // namespace troupe::gpu
