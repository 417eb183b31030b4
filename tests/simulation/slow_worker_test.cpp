#include <troupe/runtime/testing/boost_fixture.hpp>

#include <tests/support/witness.hpp>

#include <array>
#include <chrono>
#include <functional>
#include <string>
#include <vector>

namespace troupe::test {
namespace {

using namespace std::chrono_literals;
using testing::cluster;

struct timed_run {
  duration took{};
  std::vector<float> weights;
  std::vector<int> last_shares;
};

/// 200 steps, in which each rank takes its time for a slice.
timed_run run_at(const std::vector<duration>& paces, int slices, const consistency& mode = {}) {
  timed_run seen{.last_shares = std::vector<int>(paces.size())};
  cluster job{{.nodes = static_cast<int>(paces.size())}};
  job.run([&](node& home) {
    training run = start_toy(
        home,
        {.samples = std::int64_t{200} * slices, .batch = slices, .slices = slices, .consistency = mode});
    while (training_step* step = run.next()) {
      seen.last_shares[home.rank()] = 0;
      for (slice& part : step->slices()) {
        home.sleep(paces[home.rank()]);
        part.report(toy_backward(step->weights(), part.samples(), part.gradients()));
        ++seen.last_shares[home.rank()];
      }
    }
    seen.weights.assign(run.weights().begin(), run.weights().end());
    seen.took = job.elapsed();
  });
  return seen;
}

BOOST_FIXTURE_TEST_SUITE(slow_worker_test, testing::boost_fixture)

BOOST_AUTO_TEST_CASE(one_that_is_eight_times_slower_does_not_set_the_pace) {
  for (const consistency& mode : {consistency{}, consistency::parse("stale:2")}) {
    const timed_run healthy = run_at({10ms, 10ms, 10ms, 10ms, 10ms}, 20, mode);
    const timed_run limping = run_at({10ms, 10ms, 10ms, 80ms, 10ms}, 20, mode);
    BOOST_TEST(healthy.last_shares == std::vector(5, 4));
    BOOST_TEST(limping.last_shares == (std::vector{5, 5, 5, 0, 5}));
    BOOST_TEST(limping.took.count() < healthy.took.count() * 16 / 10);
    BOOST_TEST((!mode.is_sync() || same_bits(limping.weights, healthy.weights)));
  }
}

// The others are far ahead by then, and the shares change only when it has come as far.
BOOST_AUTO_TEST_CASE(nor_does_it_under_async_once_it_has_caught_up) {
  const timed_run limping = run_at({10ms, 10ms, 10ms, 80ms, 10ms}, 20, consistency::async());
  BOOST_TEST(limping.last_shares == (std::vector{5, 5, 5, 0, 5}));
  BOOST_TEST(limping.took.count() < duration{200 * 320ms}.count() / 2);
}

BOOST_AUTO_TEST_CASE(fast_and_slow_ones_come_near_their_summed_rate) {
  const timed_run mixed = run_at({20ms, 10ms, 40ms, 10ms}, 22);
  BOOST_TEST(mixed.last_shares == (std::vector{4, 8, 2, 8}));
  BOOST_TEST(mixed.took.count() * 85 / 100 < duration{200 * 80ms}.count());
}

// Each trainer hangs in turn: before its slices, and after them, in ordinary steps and before meetings.
BOOST_AUTO_TEST_CASE(one_that_hangs_is_named_and_dropped) {
  for (const training_options& options :
       {witnessed_options(false), witnessed_options(true), with_own_optimizer(witnessed_options(false))}) {
    witness seen;
    cluster{{}}.run([&](node& home) { seen.train(home, options); });
    explore({.nodes = 3}, 18, [&](cluster& job) {
      int finished = 0;
      std::string heard;
      job.run([&] {
        node home = node::join({.timeout = 3s});
        const bool is_victim = std::cmp_equal(home.rank(), job.seed() % 3);
        const result<void> ended = detail::attempt([&] {
          seen.train(home, options, [&](training& run, training_step*) {
            if (is_victim && std::cmp_equal(run.progress().steps + 1, job.seed())) {
              home.sleep(60s);
            }
          });
        });
        heard = ended ? heard : ended.failure().what();
        finished += ended && job.elapsed() < 4s ? 1 : 0;
      });
      BOOST_TEST(finished == 2);
      BOOST_TEST(heard.find("its loop has hung, and kept the others waiting for 3 s") != std::string::npos,
                 heard);
    });
    BOOST_TEST(seen.setbacks == 0);
  }
}

BOOST_AUTO_TEST_CASE(so_is_one_that_hangs_in_its_own_optimizer_or_as_it_gives_its_state) {
  for (const bool in_state : {false, true}) {
    int finished = 0;
    cluster job{{.nodes = 3}};
    job.run([&] {
      node home = node::join({.timeout = 3s});
      const auto hang_if = [&](bool is_due) { home.sleep(is_due && home.rank() == 0 ? 60s : 0s); };
      finished += detail::attempt([&] {
                    training run = start_toy(home, {.samples = 12,
                                                    .batch = 3,
                                                    .own_optimizer = true,
                                                    .checkpoints = {.folder = "saved"},
                                                    .save_state =
                                                        [&] {
                                                          hang_if(in_state);
                                                          return std::string{};
                                                        },
                                                    .load_state = [](std::string_view) {}});
                    while (training_step* step = run.next()) {
                      std::ranges::for_each(step->slices(), [](slice& part) { part.report(0); });
                      hang_if(!in_state && step->index() == 3);
                    }
                  }) && job.elapsed() < 4s
                      ? 1
                      : 0;
    });
    BOOST_TEST(finished == 2);
  }
}

// With 4 slices one trainer has twice the others' work, and with 2 one has none.
BOOST_AUTO_TEST_CASE(a_step_that_is_long_for_everyone_is_no_failure) {
  for (const int slices : {2, 3, 4}) {
    cluster{{.nodes = 3}}.run([&] {
      node home = node::join({.timeout = 1s});
      training run = start_toy(home, {.samples = 8, .batch = 4, .slices = slices});
      while (training_step* step = run.next()) {
        for (slice& part : step->slices()) {
          home.sleep(10s);
          part.report(0);
        }
      }
      BOOST_TEST(run.trainers() == 3);
    });
  }
}

BOOST_AUTO_TEST_CASE(trainers_that_wait_for_each_other_are_told_where) {
  cluster job{{.nodes = 3}};
  std::string heard;
  job.at(10s, [] {});  // Else the simulator reports the deadlock first.
  job.run([&] {
    node home = node::join({.timeout = 2s});
    std::array runs{start_toy(home, {.samples = 12, .batch = 3}),
                    start_toy(home, {.samples = 12, .batch = 3})};
    training& run = runs.at(home.rank() / 2);
    const auto go_on = [&] {
      while (training_step* step = run.next()) {
        take_toy_step(*step);
      }
    };
    const std::string text = thrown_by(go_on);
    heard += text;
  });
  BOOST_TEST(
      contains(heard, "every trainer has waited for 2 s: ranks 0, 1 in a step; rank 2 in another run"));
}

BOOST_AUTO_TEST_CASE(one_whose_heartbeats_alone_go_on_is_dropped_at_the_time_limit) {
  cluster job{{.nodes = 3, .failure_timeout = testing::forever}};
  int finished = 0;
  job.run([&] {
    node home = node::join({.timeout = 2s});
    finished += detail::attempt([&] {
                  training run = start_toy(home, {.samples = 30, .batch = 3});
                  while (training_step* step = run.next()) {
                    if (step->index() == 4 && home.rank() == 0) {
                      job.freeze(1, 60s);
                    }
                    take_toy_step(*step);
                  }
                }) && job.elapsed() > 2s &&
                        job.elapsed() < 3s
                    ? 1
                    : 0;
  });
  BOOST_TEST(finished == 2);
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::test
