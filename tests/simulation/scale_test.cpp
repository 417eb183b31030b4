// The counts of messages and bytes on which docs/scaling.md rests.

#include <troupe/actors/training/training.hpp>
#include <troupe/runtime/links/link_table.hpp>
#include <troupe/runtime/node/node_core.hpp>
#include <troupe/runtime/testing/boost_fixture.hpp>

#include <chrono>
#include <map>
#include <vector>

namespace troupe::test {
namespace {

using namespace std::chrono_literals;

constexpr std::int64_t shard_weights = 1024;

/// What the members have sent and received by each of some moments at which all are idle. They are too close
/// together for a trainer to report its pace.
class census {
public:
  void take(node& home, int moment) {
    home.sleep(time_point{(moment + 1) * 200ms} - home.now());
    const node_access core{home};
    lane_traffic& all = totals_[moment];
    for (const auto& [name, own] : core->links().traffic()) {
      all.sent_messages += own.sent_messages;
      all.sent_bytes += own.sent_bytes;
      all.received_bytes += own.received_bytes;
    }
  }

  [[nodiscard]] std::int64_t growth(std::uint64_t lane_traffic::* count, int moment) {
    return static_cast<std::int64_t>(totals_[moment].*count - totals_[moment - 1].*count);
  }

private:
  std::map<int, lane_traffic> totals_;
};

BOOST_FIXTURE_TEST_SUITE(scale_test, testing::boost_fixture)

BOOST_AUTO_TEST_CASE(joining_a_barrier_the_start_of_a_run_and_a_step_cost_what_the_model_says) {
  for (const std::int64_t n : {2, 4, 8, 16, 32}) {
    BOOST_TEST_INFO_SCOPE(n << " nodes");
    census counts;
    testing::cluster job{{.nodes = static_cast<int>(n), .failure_timeout = testing::forever}};
    job.run([&](node& home) {
      const auto count = [&](int moment) {
        counts.take(home, moment);
        home.sleep(20ms);
      };
      count(0);
      home.barrier();
      count(1);
      {
        const std::vector<float> zeros(shard_weights * n);
        training run{home, {{"w", zeros}}, {.samples = 9 * n, .batch = n, .copies = 1}};
        while (training_step* step = run.next()) {
          if (step->index() == 3 || step->index() == 4) {
            count(static_cast<int>(step->index()) - 1);
          }
          step->slices().front().report(0);
        }
      }
    });
    const std::int64_t pairs = n * (n - 1);
    BOOST_TEST(counts.growth(&lane_traffic::sent_messages, 0) == 2 * n);
    BOOST_TEST(counts.growth(&lane_traffic::sent_messages, 1) == n);
    BOOST_TEST(counts.growth(&lane_traffic::sent_messages, 3) == 2 * pairs);
    const std::int64_t overhead =
        counts.growth(&lane_traffic::sent_bytes, 3) - (2 * pairs * shard_weights * 4);
    BOOST_TEST((overhead > 0 && overhead <= 2 * pairs * 128));
    const std::int64_t rosters = counts.growth(&lane_traffic::received_bytes, 0);
    BOOST_TEST(rosters >= n * n * 30);
    BOOST_TEST(rosters <= n * ((n * 50) + 40));  // A message has a header.
    // Beside the first three steps.
    BOOST_TEST(counts.growth(&lane_traffic::sent_messages, 2) - (pairs * 3 * 2) == (3 * n * n) + (8 * n) - 3);
  }
}

BOOST_AUTO_TEST_CASE(a_loss_costs_each_survivor_a_report_and_a_notice) {
  for (const std::int64_t n : {4, 16, 64}) {
    census counts;
    testing::cluster job{{.nodes = static_cast<int>(n), .failure_timeout = testing::forever}};
    job.at(300ms, [&] { job.crash(0); });
    job.run([&](node& home) {
      if (home.rank() > 0) {
        counts.take(home, 0);
        counts.take(home, 1);
      }
      home.sleep(1h);
    });
    BOOST_TEST(counts.growth(&lane_traffic::sent_messages, 1) == 2 * (n - 1));
  }
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::test
