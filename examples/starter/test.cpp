#define BOOST_TEST_MODULE starter

#include <troupe/runtime/testing/boost_fixture.hpp>

#include "fit_line.hpp"

BOOST_FIXTURE_TEST_CASE(a_crash_changes_no_bit, troupe::testing::boost_fixture) {
  std::array<float, 2> alone{};
  troupe::testing::cluster{{.nodes = 1}}.run([&](troupe::node& node) { alone = fit_line(node); });
  BOOST_TEST(alone[0] == 3.0F, boost::test_tools::tolerance(1e-4F));

  explore({.nodes = 3}, 20, [&](troupe::testing::cluster& cluster) {
    int finished = 0;
    cluster.at(std::chrono::milliseconds{15}, [&] { cluster.crash(1); });
    cluster.run([&](troupe::node& node) {
      BOOST_TEST((fit_line(node) == alone));
      ++finished;
    });
    BOOST_TEST(finished == 2);
  });
}
