#include <troupe/actors/devices/fake_gpu.hpp>
#include <troupe/kernels/gpu/driver.hpp>
#include <troupe/kernels/layers.hpp>

#include <boost/test/unit_test.hpp>
#include <tests/gpu/target.hpp>

#include <iostream>

namespace troupe::test {
namespace {

std::string_view chosen_target;

}  // namespace

bool target_is_real_gpu() {
  return chosen_target == "gpu";
}

std::string target_name() {
  return chosen_target == "cpu" ? "cpu" : "gpu";
}

device_manager start_target(node& home) {
  device_options options;
  add_layers(options.operators);
  if (chosen_target == "cpu") {
    options.devices = testing::devices_with({});
  } else if (!target_is_real_gpu()) {
    options.devices = testing::devices_with({testing::fake_gpu{home, {.delay = {}}}});
  }
  return {home, std::move(options)};
}

}  // namespace troupe::test

int main(int argc, char** argv) {
  troupe::test::chosen_target = argv[argc - 1];
  try {
    if (troupe::test::target_is_real_gpu()) {
      std::ignore = troupe::gpu::find_gpus();
    }
  } catch (const troupe::error& absent) {
    std::cout << "skipped: " << absent.what() << '\n';
    return 77;
  }
  return boost::unit_test::unit_test_main([] { return true; }, argc, argv);
}
