// Runs with several trainers on each of several hosts.

#include <troupe/runtime/links/link_table.hpp>
#include <troupe/runtime/node/node_core.hpp>
#include <troupe/runtime/testing/boost_fixture.hpp>

#include <tests/support/checks.hpp>
#include <tests/support/layered_job.hpp>
#include <tests/support/witness.hpp>

#include <chrono>
#include <cstdint>
#include <string>
#include <vector>

namespace troupe::test {
namespace {

using namespace std::chrono_literals;
using testing::cluster;

struct layout {
  int hosts;
  int nodes_per_host;
  bool own_optimizer;
  bool pushes_early;
};

/// What all nodes send over TCP in one step, in units of the model's size.
double models_sent(const layout& given) {
  constexpr std::int64_t weights = 128 << 10;
  const int nodes = given.hosts * given.nodes_per_host;
  const auto sent_by = [](node& home) {
    const node_access core{home};
    return static_cast<double>(core->links().traffic().at("tcp").sent_bytes);
  };
  double bytes = 0;
  cluster{{.nodes = nodes,
           .failure_timeout = testing::forever,
           .shared_memory = given.nodes_per_host > 1,
           .nodes_per_host = given.nodes_per_host}}
      .run([&](node& home) {
        training run{home,
                     {{"w", std::vector<float>(weights)}},
                     {.batch = nodes,
                      .steps = 3,
                      .own_optimizer = given.own_optimizer,
                      .save_state = [] { return std::string{}; },
                      .load_state = [](std::string_view) {}}};
        while (training_step* step = run.next()) {
          if (step->index() > 0) {  // All count while none sends.
            home.sleep(100ms);
            bytes += step->index() == 1 ? -sent_by(home) : sent_by(home);
            home.sleep(100ms);
          }
          for (slice& part : step->slices()) {
            if (given.pushes_early) {
              part.done("w");
            }
            part.report(0);
          }
        }
      });
  return bytes / (4 * weights);
}

BOOST_FIXTURE_TEST_SUITE(relay_test, testing::boost_fixture)

BOOST_AUTO_TEST_CASE(four_trainers_on_each_host_send_the_bytes_of_one) {
  for (const int hosts : {2, 3}) {
    for (const bool own_optimizer : {false, true}) {
      for (const bool pushes_early : {false, true}) {
        BOOST_TEST_INFO_SCOPE(hosts << " hosts, own optimizer " << own_optimizer << ", early "
                                    << pushes_early);
        const double allreduce = 2.0 * (hosts - 1);
        for (const int nodes_per_host : {1, 4}) {
          const double sent = models_sent({hosts, nodes_per_host, own_optimizer, pushes_early});
          BOOST_TEST(sent >= allreduce);
          BOOST_TEST(sent <= 1.05 * allreduce);
        }
      }
    }
  }
}

BOOST_AUTO_TEST_CASE(the_bits_do_not_depend_on_who_shares_a_host) {
  for (std::uint64_t seed = 0; seed < 48; ++seed) {
    layered_job model;
    model.options.slices = 3 + static_cast<int>(seed % 5);
    model.options.gradient_type = seed % 2 == 0 ? element_type::float32 : element_type::bfloat16;
    model.options.shard_weights = seed % 7 == 0;
    if (seed % 3 == 0) {
      model.types = {element_type::float16, element_type::float32, element_type::bfloat16};
    }
    std::vector<float> expected;
    cluster{{}}.run([&](node& home) { expected = model.train(home); });
    cluster{{.nodes = 4 + static_cast<int>(seed % 6),
             .seed = seed,
             .shared_memory = seed % 4 < 2,
             .nodes_per_host = 2 + static_cast<int>(seed / 6 % 2)}}
        .run([&](node& home) { BOOST_TEST(same_bits(model.train(home), expected), "seed " << seed); });
  }
}

BOOST_AUTO_TEST_CASE(a_lost_relay_or_a_lost_host_costs_no_step) {
  for (const bool own_optimizer : {false, true}) {
    training_options options = witnessed_options(true);
    options.min_trainers = 1;
    options = own_optimizer ? with_own_optimizer(options) : options;
    witness seen;
    cluster{{}}.run([&](node& home) { seen.train(home, options); });
    for (const bool shared_memory : {false, true}) {
      explore({.nodes = 6, .failure_timeout = 40ms, .shared_memory = shared_memory, .nodes_per_host = 2}, 40,
              [&](cluster& job) {
                const auto victim = static_cast<int>(job.seed() % 6);
                const bool takes_host = job.seed() / 6 % 2 == 0;
                const auto strike = [&] {
                  job.seed() % 5 < 2 ? job.freeze(victim) : job.crash(victim);
                  takes_host ? job.crash(victim ^ 1) : void();
                };
                int finished = 0;
                job.run([&](node& home) {
                  seen.train(home, options, [&](training&, const training_step* step) {
                    if (home.rank() == victim && step != nullptr && step->index() == 3) {
                      job.at(job.elapsed() + (job.seed() * 131us), strike);
                    }
                  });
                  ++finished;
                });
                BOOST_TEST(finished == (takes_host ? 4 : 5));
                BOOST_TEST(seen.setbacks == 0);
              });
    }
  }
}

BOOST_AUTO_TEST_CASE(loops_that_all_stop_early_all_have_that_step) {
  explore({.nodes = 6, .faults = {.delays = 20, .until = 20ms, .longest = 5ms}, .nodes_per_host = 2}, 100,
          [](cluster& job) {
            job.run([&](node& home) {
              training run = start_toy(home, {.samples = 60, .batch = 6});
              take_toy_step(*run.next());
              BOOST_TEST(run.next()->index() == 1);
            });
          });
}

BOOST_AUTO_TEST_CASE(a_host_needs_a_node) {
  CHECK_THROWS("'nodes_per_host' must be at least 1", cluster({.nodes_per_host = 0}));
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::test
