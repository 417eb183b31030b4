// Reading a training run: its checkpoints through a read-only service, and its shards while it goes on.

#include <troupe/actors/training/training.hpp>
#include <troupe/runtime/testing/boost_fixture.hpp>

#include <tests/support/checks.hpp>
#include <tests/support/service.hpp>

namespace troupe::test {
namespace {

using namespace std::chrono_literals;
using floats = std::vector<float>;
using testing::cluster;

const std::vector<std::uint64_t> keys{1, 2, 3, 4, 5, 6, 7, 99};

/// After n steps "w" is n, and so is each row but the last. It calls `in_step` before it reports.
void count_up(
    node& home, training_options options, const std::function<void(training&)>& in_step = [](training&) {}) {
  options.batch = options.slices = 2;
  options.optimizer = {.type = "momentum", .rate = 1, .settings = {{"momentum", 0.0}}};
  options.tables = {{.name = "t", .width = 1, .seed = 77, .bound = 0x1p-30F}};
  training run{home, {{"w", spread(0)}}, options};
  while (training_step* step = run.next()) {
    in_step(run);
    for (slice& part : step->slices()) {
      std::ranges::fill(part.gradients(), -1);
      part.add_rows("t", std::span{keys}.first(7), floats(7, -1));
      part.report(0);
    }
  }
}

void check_serves(parameter_client& client, std::int64_t step) {
  const pulled rows = client.pull_rows("t", keys);
  BOOST_TEST(std::ranges::count(rows.values.values<float>(), static_cast<float>(step)) == 7);
  BOOST_TEST((rows.values.values<float>()[7] != 0 && std::abs(rows.values.values<float>()[7]) <= 0x1p-30F));
  BOOST_TEST(rows.version == step);
  BOOST_TEST(level(client.pull({"w"}).at(0)) == static_cast<float>(step));
}

BOOST_FIXTURE_TEST_SUITE(serving_test, testing::boost_fixture)

BOOST_AUTO_TEST_CASE(a_service_follows_a_runs_folder_while_that_goes_on) {
  cluster{{.nodes = 3}}.run([](node& home) {
    count_up(home, {.steps = 2, .checkpoints = {"saved"}});
    serve_parameters_async(home);
    parameter_client client{home};
    if (client.begin_init()) {
      client.finish_init({.checkpoints = {"saved"}});
    }
    check_serves(client, 2);
    BOOST_TEST(client.refresh() == 2);
    CHECK_THROWS("read-only", client.push({{"w", spread(1)}}));
    CHECK_THROWS("read-only", client.remove_rows("t", keys));
    home.barrier();
    count_up(home, {.steps = 5, .checkpoints = {"saved"}}, [&](training&) { check_serves(client, 2); });
    BOOST_TEST((home.rank() != 1 || client.refresh() == 5));
    home.barrier();
    check_serves(client, 5);
    home.barrier();
  });
}

BOOST_AUTO_TEST_CASE(a_service_shows_a_chosen_step_and_refuses_definitions_that_differ) {
  cluster{{}}.run([](node& home) {
    count_up(home, {.steps = 3, .checkpoints = {"saved"}, .checkpoint_every = 1});
    serve_parameters_async(home);
    const service_options chosen{.checkpoints = {"saved/step-000000000002"}};
    {
      parameter_client mistaken{home, {.pull_only = true}};
      BOOST_TEST(mistaken.begin_init());
      mistaken.init({.name = "t", .width = 2});
      CHECK_THROWS("table 't' has width 1 there, not 2", mistaken.finish_init(chosen));
    }
    parameter_client client{home};
    BOOST_TEST(client.begin_init());
    client.init("w", spread(0));
    client.finish_init(chosen);
    BOOST_TEST(client.refresh() == 2);
    BOOST_TEST(client.origin().step == 2);
    check_serves(client, 2);
  });
}

BOOST_AUTO_TEST_CASE(a_client_that_only_pulls_reads_a_run_through_a_loss_and_fails_at_its_end) {
  for (const int hosts : {0, 2}) {
    explore({.nodes = 3 + hosts}, 10, [&](cluster& job) {
      job.run([&](node& home) {
        if (home.rank() >= 3) {
          host_shard(home);
          return;
        }
        std::optional<parameter_client> reader;
        count_up(home, {.steps = 8}, [&](training& run) {
          if (home.rank() == 0) {
            parameter_client& own =
                reader ? *reader : reader.emplace(home, client_options{.pull_only = true});
            if (run.progress().steps > 0) {
              check_serves(own, run.progress().steps);
            }
            if (run.progress().steps == 3) {
              job.crash(2 + hosts);
            }
          }
        });
        if (reader) {
          home.sleep(1s);
          const time_point start = home.now();
          BOOST_TEST(!reader->pull_rows_async("t", keys).get_result());
          BOOST_TEST((home.now() - start < 1s));
        }
      });
    });
  }
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::test
