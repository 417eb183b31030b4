#include <troupe/runtime/testing/boost_fixture.hpp>

#include <tests/support/checks.hpp>
#include <tests/support/service.hpp>
#include <tests/support/toy_tables.hpp>

namespace troupe::test {
namespace {

using namespace std::chrono_literals;
using floats = std::vector<float>;
using key_list = std::vector<std::uint64_t>;
using testing::cluster;

void init_table(parameter_client& client, const table_options& table, const consistency& mode = {}) {
  if (client.begin_init()) {
    client.init(table);
    client.init("w", spread(0), optimizer_options{.rate = 1});
    client.finish_init({.consistency = mode});
  }
}

BOOST_FIXTURE_TEST_SUITE(table_test, testing::boost_fixture)

BOOST_AUTO_TEST_CASE(first_values_depend_on_seed_and_key_alone_and_a_pull_stores_nothing) {
  const auto first_rows = [](int shards, std::uint64_t seed) {
    floats rows;
    with_service(1, shards, [&](node&, parameter_client& client) {
      init_table(client, {.name = "t", .width = 4, .seed = seed, .bound = 2, .memory_limit = 16});
      key_list keys(500);
      std::iota(keys.begin(), keys.end(), ~std::uint64_t{249});
      rows = values_of<float>(client.pull_rows("t", keys).values);
      const key_list fresh{1'000'000};
      client.push({{"t", floats(4), fresh}});  // The one row that fits still does.
      BOOST_TEST(client.pull_rows("t", {}).values.shape() == (extents{0, 4}));
    });
    return rows;
  };
  const floats rows = first_rows(1, 7);
  BOOST_TEST(same_bits(rows, first_rows(3, 7)));
  BOOST_TEST(!same_bits(rows, first_rows(1, 8)));
  BOOST_TEST((std::ranges::min(rows) >= -2 && std::ranges::min(rows) < -1.9F));
  BOOST_TEST((std::ranges::max(rows) <= 2 && std::ranges::max(rows) > 1.9F));
}

BOOST_AUTO_TEST_CASE(repeated_keys_are_summed_in_order_and_each_row_has_its_own_state) {
  with_service(1, 2, [](node&, parameter_client& client) {
    init_table(client, {.name = "t",
                        .width = 1,
                        .bound = 0,
                        .optimizer = optimizer_options{
                            .type = "momentum", .rate = 1, .settings = {{"momentum", 0.5}}}});
    // In order the ones vanish; in a tree, or backwards, two of them would count.
    client.push({{"t", floats{0x1p24F, 4, 1, 1, 1}, key_list{1, 2, 1, 1, 1}}});
    client.push({{"t", floats{0, 8}, key_list{2, 3}}});
    const pulled rows = client.pull_rows("t", key_list{3, 2, 1, 2, 4});
    BOOST_TEST(values_of<float>(rows.values) == (floats{-8, -6, -0x1p24F, -6, 0}));
    BOOST_TEST(rows.version == 2);

    CHECK_THROWS("2 keys need float32[2, 1]", client.push({{"t", floats{1}, key_list{1, 2}}}));
    CHECK_THROWS("'t' is a table", client.pull({"t"}));
    CHECK_THROWS("'w' is not a table", client.pull_rows("w", {}));
    CHECK_THROWS("trainer 0 pushed a gradient of 't' that is not finite",
                 client.push({{"t", floats{INFINITY}, key_list{1}}}));
  });
}

BOOST_AUTO_TEST_CASE(a_full_table_refuses_the_whole_push_on_every_shard) {
  explore({.nodes = 5}, 20, [](cluster& job) {
    const consistency mode = job.seed() % 2 == 0 ? consistency::sync() : consistency::async();
    int accepted = 0;
    int finished = 0;
    with_service(job, 2, [&](node& home, parameter_client& client) {
      init_table(client,
                 {.name = "t",
                  .width = 2,
                  .bound = 0,
                  .optimizer = optimizer_options{.rate = 1},
                  .memory_limit = std::int64_t{3} * 8},
                 mode);
      key_list keys(12);
      std::iota(keys.begin(), keys.end(), 0);
      for (int i = home.rank(); i < 12; i += 2) {
        const result<push_outcome> pushed =
            client.push_async({{"w", spread(1)}, {"t", floats(2, 1), std::span{keys}.subspan(i, 1)}})
                .get_result();
        accepted += pushed ? 1 : 0;
        if (!pushed) {
          CHECK_CONTAINS(pushed.failure().what(), "exceed its 'memory_limit' of 24");
        }
      }
      if (++finished == 2) {
        BOOST_TEST((accepted > 0 && accepted <= 9));
        BOOST_TEST(level(client.pull({"w"}).at(0)) ==
                   static_cast<float>(mode.is_sync() ? -accepted / 2 : -accepted));
        BOOST_TEST(std::ranges::count(values_of<float>(client.pull_rows("t", keys).values), 0.0F) ==
                   2 * (12 - accepted));
      }
    });
  });
}

BOOST_AUTO_TEST_CASE(training_with_rows_and_clipping_has_the_same_bits_on_any_layout) {
  std::vector<double> alone;
  cluster{{}}.run([&](node& home) { alone = train_table_toy(home, table_toy_options()); });
  for (const auto& [trainers, shards] : {std::pair{2, 0}, {3, 1}, {5, 4}, {8, 0}}) {
    explore(
        {.nodes = trainers + shards, .faults = {.delays = 2, .freezes = 2, .until = 10ms, .longest = 3ms}}, 3,
        [&, count = trainers](cluster& job) {
          job.run([&](node& home) {
            if (home.rank() < count) {
              BOOST_TEST(same_bits(train_table_toy(home, table_toy_options()), alone));
            } else {
              host_shard(home);
            }
          });
        });
  }
}

BOOST_AUTO_TEST_CASE(rows_and_dense_gradients_share_one_divisor_and_one_norm) {
  cluster{{.nodes = 2}}.run([](node& home) {
    training run{home,
                 {{"w", floats{0}}},
                 {.samples = 2,
                  .batch = 2,
                  .epochs = 2,
                  .optimizer = {.rate = 1},
                  .tables = {{.name = "t", .width = 1, .bound = 0}},
                  .clip_norm = 2.5,
                  .non_finite = non_finite::skip}};
    while (training_step* step = run.next()) {
      slice& part = step->slices().front();
      part.gradients()[0] = 3;
      if (home.rank() == 1) {
        part.add_rows("t", key_list{9}, floats{step->index() == 0 ? 8 : NAN});
      }
      BOOST_TEST(run.progress().norm.value_or(-1) == (step->index() == 0 ? -1 : 5));
      part.report(0);
    }
    BOOST_TEST(run.progress().skipped);
    BOOST_TEST(std::abs(run.weights()[0] + 1.5) < 1e-6);
    BOOST_TEST(std::abs(run.rows("t", key_list{9}).values<float>()[0] + 2) < 1e-6);
    home.barrier();
  });
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::test
