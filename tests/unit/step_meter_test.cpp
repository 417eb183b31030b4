#include <troupe/actors/training/loop/step_meter.hpp>

#include <tests/support/checks.hpp>

namespace troupe::test {
namespace {

using namespace std::chrono_literals;

/// Of a loop that has taken ten steps of 100 samples, and then none for `pause`.
double rate_after(duration step, duration pause) {
  time_point now;
  step_meter meter{0, now};
  for (int steps = 1; steps <= 10; ++steps) {
    meter.pushed(100, 1, now += step);
    meter.resumed({.steps = steps, .total_steps = 99}, now);
  }
  proto::NodeStatus status;
  meter.describe(status, now + pause);
  return status.training().samples_per_second();
}

BOOST_AUTO_TEST_SUITE(step_meter_test)

BOOST_AUTO_TEST_CASE(a_loop_that_has_stalled_has_no_rate_and_a_slow_one_has) {
  BOOST_TEST(rate_after(100ms, 0s) == 1000);
  BOOST_TEST(rate_after(100ms, 5s) == 0);
  BOOST_TEST(rate_after(10s, 10s) == 5);
  BOOST_TEST(rate_after(10s, 21s) == 0);
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::test
