// Members that leave while others are still making their links.

#include <troupe/runtime/testing/boost_fixture.hpp>

#include <tests/support/checks.hpp>

namespace troupe::test {
namespace {

using namespace std::chrono_literals;
using testing::cluster;

BOOST_FIXTURE_TEST_SUITE(forming_test, testing::boost_fixture)

BOOST_AUTO_TEST_CASE(nobody_waits_for_a_rank_that_gave_up_before_it_was_linked) {
  explore({.nodes = 3}, 20, [](cluster& job) {
    int joined = 0;
    job.delay(1, 2, 2s);
    job.run([&] {
      if (cluster::rank_of_thread() == 2) {
        CHECK_THROWS("waiting for links to 1 members", node::join({.timeout = 1s}));
        return;
      }
      node home = node::join();
      BOOST_CHECK(job.elapsed() < 10s);
      home.barrier();
      if (home.rank() == 1) {
        CHECK_THROWS("has left the job", home.lane_to(2));
      }
      ++joined;
    });
    BOOST_TEST(joined == 2);
  });
}

BOOST_AUTO_TEST_CASE(a_newcomer_joins_though_a_member_leaves_as_it_dials) {
  explore({.nodes = 3}, 20, [](cluster& job) {
    std::vector<int> members;
    job.at(1s, [&] {
      job.delay(1, 2, 2s);
      job.restart(2);
    });
    job.run([&](node& home) {
      if (home.rank() == 2 && job.elapsed() > 1s) {
        members = home.members();
      } else {
        home.sleep(home.rank() == 1 ? 2s : 1min);
      }
    });
    BOOST_TEST(members == (std::vector{0, 2}));
  });
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::test
