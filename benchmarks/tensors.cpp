// What the host spends on each of 1,000 tiny tensors in one step of Adam:
//
//     bench_tensors cpu|gpu variables|bindings
//
// The GPU is a fake whose updates run only in the last step, which is checked and not timed. So its figure is
// all that happens before and after the kernel, from the call to its return.

#include <troupe/actors/devices/client/array_copier.hpp>
#include <troupe/actors/devices/device_manager.hpp>
#include <troupe/kernels/testing/fake_driver.hpp>

#include "timing.hpp"

#include <cmath>

namespace {

constexpr int tensors = 1000;

troupe::device_registry with_gated_gpu(const bool& runs_kernels) {
  troupe::device_registry registry;
  registry.add("CPU", troupe::device_registry::built_in().factory("CPU"));
  registry.add("GPU", [&runs_kernels](const troupe::device_resources&) {
    const auto run_kernel = [&runs_kernels](const troupe::gpu::launch& work) {
      if (runs_kernels) {
        troupe::gpu::run_on_host(work);
      }
    };
    std::vector<std::unique_ptr<troupe::device_backend>> found;
    found.push_back(std::make_unique<troupe::gpu::backend>(std::make_shared<troupe::gpu::fake_driver>(
        troupe::gpu::fake_driver::traits{.chunk_bytes = 2 << 20, .run_kernel = run_kernel})));
    return found;
  });
  return registry;
}

}  // namespace

int main(int argc, char** argv) {
  const std::vector<std::string> words{argv + 1, argv + argc};
  bool runs_kernels = false;
  auto node = troupe::node::join();
  const troupe::device_manager devices{node, {.devices = with_gated_gpu(runs_kernels)}};
  const troupe::device device = devices.open(words.at(0));
  const troupe::array_copier carrier{node};

  std::vector<troupe::operator_descriptor> step;
  std::vector<troupe::array> memory;
  std::vector<troupe::binding> bindings;
  for (int i = 0; i < tensors; ++i) {
    // Two groups take turns, as weights and biases do.
    std::vector<troupe::argument> arguments{{"rate", 0.001}, {"weight_decay", i % 2 == 0 ? 0.01 : 0.0}};
    for (const char* slot : {"Gradients", "Weights", "Mean", "MeanSquare"}) {
      const std::string name = "layers." + std::to_string(i) + "." + slot;
      const std::vector<float> ones(1 + (i % 32), 1);
      if (words.at(1) == "bindings") {
        memory.push_back(carrier.copy_of(ones, carrier.place_named(words.at(0))));
        bindings.push_back({name, memory.back().writable()});
      } else {
        device.write(name, ones);
      }
      arguments.push_back({slot, name});
    }
    step.push_back(devices.operators().describe("adam", arguments));
  }
  const auto take_step = [&] { device.run(step, bindings); };
  bench::print_figure("tensor", bench::median_microseconds(301, [] {}, take_step) / tensors);

  runs_kernels = true;
  take_step();
  const troupe::array last =
      bindings.empty() ? device.read(step.back().outputs(0)) : carrier.copy_of(memory.end()[-3]);
  bench::check_result(last.values<float>().back() < 1);
}
