// What a training step pays for its counters while nobody watches. It is too little to show in an epoch.

#include <troupe/actors/training/loop/step_meter.hpp>
#include <troupe/runtime/os/os_environment.hpp>

#include <chrono>
#include <iostream>

int main() {
  constexpr int steps = 10'000'000;
  const auto home = troupe::make_os_environment();
  const troupe::time_point start = home->now();
  troupe::step_meter meter{0, start};
  for (int step = 0; step < steps; ++step) {
    meter.pushed(1, 1, home->now());
    meter.resumed({.steps = step}, home->now());
  }
  const std::chrono::duration<double, std::nano> taken = home->now() - start;
  std::cout << R"({"nanoseconds": )" << taken.count() / steps << "}\n";
}
