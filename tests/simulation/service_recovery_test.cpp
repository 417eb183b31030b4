#include <troupe/actors/checkpoints/saving/folder.hpp>
#include <troupe/runtime/testing/boost_fixture.hpp>

#include <tests/support/checks.hpp>
#include <tests/support/service.hpp>

#include <array>
#include <chrono>
#include <string>
#include <utility>
#include <vector>

namespace troupe::test {
namespace {

using namespace std::chrono_literals;
using testing::cluster;

BOOST_FIXTURE_TEST_SUITE(service_recovery_test, testing::boost_fixture)

BOOST_AUTO_TEST_CASE(a_service_goes_on_down_to_its_last_shard_and_names_the_loss_that_ends_it) {
  explore({.nodes = 5}, 12, [](cluster& job) {
    with_service(job, 1, [&](node& home, parameter_client& client) {
      const std::vector<std::uint64_t> keys{1, 2, 3, 4, 5, 6, 7};
      BOOST_TEST_REQUIRE(client.begin_init());
      client.init("w", spread(0), optimizer_options{.rate = 1});
      client.init({.name = "t", .width = 1, .bound = 0, .optimizer = optimizer_options{.rate = 1}});
      client.finish_init({.checkpoints = {"saved"}});
      const auto crash = [&](int turn) { job.crash(1 + static_cast<int>((job.seed() + turn) % 4)); };
      for (int pushes = 1; pushes <= 3; ++pushes) {
        client.push({{"w", spread(1)}, {"t", std::vector(7, 1.0F), keys}});
        crash(pushes);
        BOOST_TEST(verify_checkpoint(home.disk(), client.save()).contents.tables.at(0).version == pushes);
        BOOST_TEST(level(client.pull({"w"}).at(0)) == static_cast<float>(-pushes));
        BOOST_TEST(level(client.pull_rows("t", keys)) == static_cast<float>(-pushes));
        home.sleep(1s);
      }
      crash(4);
      CHECK_THROWS("was lost", client.pull({"w"}));
    });
  });
}

BOOST_AUTO_TEST_CASE(a_service_fails_when_both_copies_of_a_piece_go_together) {
  cluster job{{.nodes = 4}};
  with_service(job, 1, [&](node&, parameter_client& client) {
    init_plain(client);
    job.crash(1), job.crash(2);
    CHECK_THROWS("every copy of a part of the parameters is gone", client.pull({"w"}));
  });
}

// Each rank has a shard and a client, so a replacement takes both places.
BOOST_AUTO_TEST_CASE(the_ranks_of_a_service_are_replaced_one_after_another) {
  explore({.nodes = 2}, 30, [](cluster& job) {
    const consistency mode = consistency::parse(std::array{"sync", "stale:1", "async"}.at(job.seed() % 3));
    job.at(20ms + (job.seed() * 30us), [&] { job.restart(0); });
    job.at(60ms, [&] { job.restart(1); });
    int elected = 0;
    std::array<std::int64_t, 2> answered{};
    job.run([&](node& home) {
      const future<void> deserted = serve_parameters_async(home);
      parameter_client client{home};
      if (client.begin_init()) {
        ++elected;
        client.init("0", std::vector{0});
        client.init("1", std::vector{0});
        client.init("w", spread(0));
        client.finish_init({.consistency = mode});
      }
      const std::string own = std::to_string(home.rank());
      // The last push of the client before may have been applied with no answer.
      const int found = client.pull({own}).at(0).values.values<int>()[0];
      BOOST_TEST((found == answered.at(home.rank()) || found == answered.at(home.rank()) + 1));
      for (int count = found + 1; job.elapsed() < 100ms; ++count) {
        const round_trip made = client.push_pull({{own, std::vector{1}}, {"w", spread(1)}}, {own});
        BOOST_TEST((answered.at(home.rank()) = made.parameters.at(0).values.values<int>()[0]) == count);
        home.sleep(1ms);
      }
      client.leave();
      home.sleep(50ms);
    });
    BOOST_TEST((elected == 1 && std::ranges::min(answered) > 30));
  });
}

// The service is one piece, so its replica has seen no push but through the owner.
BOOST_AUTO_TEST_CASE(a_replacement_client_learns_from_a_replica_how_far_the_lost_one_had_come) {
  cluster job{{.nodes = 3}};
  bool is_replacement = false;
  job.run([&](node& home) {
    if (home.rank() > 0) {
      std::ignore = serve_parameters_async(home);
      home.sleep(1min);
      return;
    }
    parameter_client client{home, {.ranks = {1, 2}}};
    if (client.begin_init()) {
      client.init("count", std::vector{0});
      client.finish_init({.consistency = consistency::async()});
    }
    BOOST_TEST(client.last_push() == (is_replacement ? 3 : 0));
    for (int push = 0; push < 3; ++push) {
      client.push({{"count", std::vector{1}}});
    }
    if (!std::exchange(is_replacement, true)) {
      job.at(job.elapsed() + 1s, [&] { job.restart(0); });
      job.crash(1), job.crash(0);
    }
    BOOST_TEST(client.pull({"count"}).at(0).values.values<int>()[0] == 6);
  });
}

// The first loss may come when an owner has passed a push on to one of its two replicas.
BOOST_AUTO_TEST_CASE(three_copies_outlast_a_loss_during_a_push_and_another_right_after_it) {
  explore({.nodes = 4}, 400, [](cluster& job) {
    with_service(job, 1, [&](node& /*home*/, parameter_client& client) {
      const std::vector<std::uint64_t> keys{1, 2, 3, 4, 5, 6, 7};
      BOOST_TEST_REQUIRE(client.begin_init());
      client.init("w", spread(0), optimizer_options{.rate = 1});
      client.init({.name = "t", .width = 1, .bound = 0, .optimizer = optimizer_options{.rate = 1}});
      client.finish_init({.copies = 3});
      const duration first = job.elapsed() + 1ms + (job.seed() * 5us);
      job.at(first, [&] { job.crash(1); });
      job.at(first + 300us + (job.seed() % 8 * 100us), [&] { job.crash(2); });
      float pushes = 0;
      for (; job.elapsed() < first + 3ms; ++pushes) {
        client.push({{"w", spread(1)}, {"t", std::vector(7, 1.0F), keys}});
      }
      BOOST_TEST(level(client.pull({"w"}).at(0)) == -pushes);
      BOOST_TEST(level(client.pull_rows("t", keys)) == -pushes);
    });
  });
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::test
