// The pipeline in one process, where a replica crashes at another point of a step for each seed.

#include <troupe/kernels/layers.hpp>
#include <troupe/runtime/testing/boost_fixture.hpp>

#include "pipeline.hpp"

#include <numeric>

namespace pipeline {
namespace {

constexpr int steps = 150;

std::vector<float> losses_in(testing::cluster& job) {
  std::vector<float> losses;
  job.run([&](node& home) {
    device_options options;
    add_layers(options.operators);
    const device_manager devices{home, options};
    offer<replica>(home);
    if (home.rank() == 0) {
      losses = train(home, steps);
    }
    home.barrier();
  });
  return losses;
}

BOOST_FIXTURE_TEST_CASE(a_crash_of_either_replica_loses_no_step, testing::boost_fixture) {
  testing::cluster calm{{.nodes = 3}};
  const std::vector<float> undisturbed = losses_in(calm);

  explore({.nodes = 3}, 20, [&](testing::cluster& job) {
    job.at(calm.elapsed() / 2, [&] { job.crash(1 + static_cast<int>(job.seed() % 2)); });
    const std::vector<float> losses = losses_in(job);

    BOOST_TEST_REQUIRE(losses.size() == undisturbed.size());
    const auto same = std::ranges::mismatch(losses, undisturbed).in1 - losses.begin();
    BOOST_TEST((same > steps / 4 && same < steps * 3 / 4));  // From the crash on, the batch is half as large.
    BOOST_TEST(std::reduce(losses.end() - 20, losses.end()) <
               std::reduce(losses.begin(), losses.begin() + 20) / 3);
  });
}

}  // namespace
}  // namespace pipeline

int main(int argc, char** argv) {
  return boost::unit_test::unit_test_main([] { return true; }, argc, argv);
}
