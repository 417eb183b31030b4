// Pushes and pulls that lie in shared memory, when their sender stops waiting for the answer.

#include <troupe/runtime/testing/boost_fixture.hpp>

#include <tests/support/checks.hpp>
#include <tests/support/service.hpp>

#include <limits>

namespace troupe::test {
namespace {

using namespace std::chrono_literals;
using testing::cluster;

/// A push of this many is not copied.
constexpr std::int64_t lent_size = 300'000;

void init_large(parameter_client& client) {
  if (client.begin_init()) {
    client.init("w", std::vector<float>(lent_size), optimizer_options{.rate = 1});
    client.finish_init();
  }
  std::ignore = client.origin();
}

BOOST_FIXTURE_TEST_SUITE(loan_test, testing::boost_fixture)

BOOST_AUTO_TEST_CASE(the_waiting_push_of_a_trainer_that_has_gone_keeps_its_values) {
  for (const bool crashes : {false, true}) {
    explore({.nodes = 4, .shared_memory = true}, 5, [&](cluster& job) {
      with_service(job, 2, [&](node& home, parameter_client& client) {
        init_plain(client);
        std::ignore = client.origin();
        if (home.rank() == 1) {
          std::ignore = client.push_async({{"w", spread(10)}});
          home.sleep(50ms);
          if (crashes) {
            job.crash(1);
          }
          return;
        }
        home.sleep(1s);
        BOOST_TEST(level(client.push_pull({{"w", spread(2)}}, {"w"}).parameters.at(0)) == -6);
      });
    });
  }
}

BOOST_AUTO_TEST_CASE(a_buffer_is_the_callers_again_when_its_push_has_timed_out) {
  explore({.nodes = 2, .shared_memory = true}, 3, [](cluster& job) {
    job.run([] {
      node home = node::join({.timeout = 1s});
      std::ignore = serve_parameters_async(home);  // So one shard is in the caller's own node.
      parameter_client client{home};
      init_large(client);
      const array own = client.allocate({element_type::float32, {lent_size}});
      const std::span values = own.writable().values<float>();
      std::ranges::fill(values, home.rank() == 0 ? 10 : 2);
      if (home.rank() == 0) {
        CHECK_THROWS("waiting for another trainer", client.push({{"w", own}}));
        BOOST_TEST(std::ranges::count(values, 10) == lent_size);
        std::ranges::fill(values, std::numeric_limits<float>::quiet_NaN());
        home.sleep(500ms);
      } else {
        home.sleep(1200ms);
        client.push({{"w", own}});
      }
      home.barrier();
      BOOST_TEST(level(client.pull({"w"}).at(0)) == -6);
      std::ranges::fill(values, 1);
      BOOST_TEST(level(client.push_pull({{"w", own}}, {"w"}).parameters.at(0)) == -7);
      home.barrier();
    });
  });
}

BOOST_AUTO_TEST_CASE(a_frozen_shards_late_store_misses_the_weights_that_a_client_has_since) {
  explore({.nodes = 3, .failure_timeout = 40ms, .shared_memory = true}, 40, [](cluster& job) {
    job.run([&](node& home) {
      if (home.rank() > 0) {
        std::ignore = serve_parameters_async(home).get_result();
        return;
      }
      parameter_client client{home, {.ranks = {1, 2}}};
      init_plain(client);
      job.at(job.elapsed() + (job.seed() * 25us), [&] { job.freeze(2, 200ms); });
      std::vector<pulled> kept;
      while (job.elapsed() < 400ms) {
        if (auto made = client.push_pull_async({{"w", spread(1)}}, {"w"}).get_result()) {
          kept.push_back(made.value().parameters.at(0));
        }
        home.sleep(kept.size() < 3 ? 0ms : 60ms);
      }
      for (const pulled& seen : kept) {
        BOOST_TEST(level(seen) == static_cast<float>(-seen.version));
      }
    });
  });
}

BOOST_AUTO_TEST_CASE(a_push_that_nobody_waits_for_is_applied_though_its_node_ends) {
  for (const consistency mode : {consistency::sync(), consistency::async()}) {
    explore({.nodes = 4}, 10, [&](cluster& job) {
      with_service(job, 2, [&](node& home, parameter_client& client) {
        if (home.rank() == 0) {
          init_plain(client, {.consistency = mode, .clip_norm = 1e9});
          client.leave();
          home.sleep(1s);
          BOOST_TEST(level(client.pull({"w"}).at(0)) == -3);
        } else {
          home.sleep(100ms);
          std::ignore = client.push_async({{"w", spread(3)}});  // It has yet to learn of the parameters.
        }
      });
    });
  }
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::test
