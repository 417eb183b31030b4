// What tables have besides gradients: limits, edits, signed keys, and checkpoints that leave rows out.

#include <troupe/actors/checkpoints/saving/folder.hpp>
#include <troupe/runtime/testing/boost_fixture.hpp>

#include <tests/support/checks.hpp>
#include <tests/support/service.hpp>
#include <tests/support/witness.hpp>

namespace troupe::test {
namespace {

using floats = std::vector<float>;
using key_list = std::vector<std::uint64_t>;
using signed_keys = std::vector<std::int64_t>;
using testing::cluster;

void start_table(parameter_client& client, table_options table, const service_options& options = {}) {
  table.name = "t";
  table.bound = 0;
  table.optimizer = table.optimizer.value_or(optimizer_options{.rate = 1});
  BOOST_TEST(client.begin_init());
  client.init(table);
  client.finish_init(options);
}

key_list keys_from(std::uint64_t first, std::size_t count) {
  key_list keys(count);
  std::iota(keys.begin(), keys.end(), first);
  return keys;
}

std::int64_t own_bytes(disk& files, const std::filesystem::path& checkpoint) {
  std::int64_t bytes = 0;
  for (const std::string& name : files.list(checkpoint)) {
    bytes += name.starts_with("shard-") ? files.size(checkpoint / name) : 0;
  }
  return bytes;
}

BOOST_FIXTURE_TEST_SUITE(table_rows_test, testing::boost_fixture)

BOOST_AUTO_TEST_CASE(a_key_is_admitted_in_its_nth_update_and_evicted_when_idle) {
  with_service(1, 2, [](node&, parameter_client& client) {
    start_table(client, {.width = 1, .admit_after = 2, .evict_after = 2});
    const auto push = [&](const key_list& keys) {
      client.push({{"t", floats(keys.size(), -1), keys}});
      return values_of<float>(client.pull_rows("t", key_list{1, 2, 3}).values);
    };
    BOOST_TEST(push({1, 1, 2, 3}) == (floats{0, 0, 0}));
    BOOST_TEST(push({1, 2}) == (floats{1, 1, 0}));
    BOOST_TEST(push({1}) == (floats{2, 1, 0}));
    BOOST_TEST(push({3}) == (floats{2, 0, 0}));  // Its first update has been forgotten.
    BOOST_TEST(push({2, 3}) == (floats{0, 0, 1}));
    BOOST_TEST(values_of<std::uint64_t>(client.keys("t")) == key_list{3});
  });
}

BOOST_AUTO_TEST_CASE(max_rows_keeps_the_same_rows_on_any_number_of_shards_and_through_a_checkpoint) {
  const auto kept = [](int shards_before, int shards_after) {
    std::vector<std::uint64_t> keys;
    std::map<std::filesystem::path, std::vector<std::byte>> files;
    for (const std::uint64_t half : {0, 1}) {
      cluster job{{.nodes = 1 + (half == 0 ? shards_before : shards_after)}};
      std::ranges::for_each(files, [&](const auto& file) { job.disk().write(file.first, file.second); });
      with_service(job, 1, [&](node&, parameter_client& client) {
        start_table(client, {.width = 1, .admit_after = 2, .max_rows = 300}, {.checkpoints = {"saved"}});
        for (std::uint64_t step = 10 * half; step < 10 + (13 * half); ++step) {
          client.push({{"t", floats(200, 1), keys_from(step * 40, 200)}});
        }
        const std::filesystem::path saved = client.save();
        for (const std::string& name : job.disk().list(saved)) {
          files[saved / name] = job.disk().read_all(saved / name);
        }
        keys = values_of<std::uint64_t>(client.keys("t"));
      });
    }
    return keys;
  };
  const key_list alone = kept(1, 1);
  BOOST_TEST((alone.size() <= 300 && alone.size() > 280));
  BOOST_TEST(alone.front() > 300U);
  BOOST_TEST(kept(3, 5) == alone);
}

BOOST_AUTO_TEST_CASE(rows_are_loaded_listed_and_removed_and_signed_keys_stay_signed) {
  with_service(1, 3, [](node&, parameter_client& client) {
    start_table(client, {.width = 2, .optimizer = optimizer_options{.type = "adagrad", .rate = 1}});
    client.push({{"t", floats{3, 3}, signed_keys{7}}});
    client.load_rows("t", signed_keys{7, -5, 9, INT64_MIN}, floats{1, 2, 3, 4, 5, 6, 7, 8});
    client.remove_rows("t", signed_keys{9, 1000});
    BOOST_TEST(values_of<std::int64_t>(client.keys("t")) == (signed_keys{INT64_MIN, -5, 7}));
    client.push({{"t", floats{4, 4}, signed_keys{7}}});  // With new state, the step is 1.
    const signed_keys some{7, 9};
    const key_list same_bits{~std::uint64_t{4}};
    const std::vector<pulled> rows = client.pull_rows({{"t", some}, {"t", same_bits}});
    BOOST_TEST(values_of<float>(rows.at(0).values) == (floats{0, 1, 0, 0}));
    BOOST_TEST(values_of<float>(rows.at(1).values) == (floats{3, 4}));
    CHECK_THROWS("is not finite", client.load_rows("t", some, floats{1, 2, NAN, 4}));
    CHECK_THROWS("2 keys need float32[2, 2]", client.load_rows("t", some, floats{1}));
  });
}

BOOST_AUTO_TEST_CASE(keys_that_wait_for_admission_take_none_of_the_memory_limit) {
  with_service(1, 1, [](node&, parameter_client& client) {
    start_table(client, {.width = 1, .memory_limit = 8, .admit_after = 2});
    client.push({{"t", floats(9), keys_from(0, 9)}});
    CHECK_THROWS("3 new rows beside 0", client.push({{"t", floats(3), keys_from(0, 3)}}));
    client.push({{"t", floats(9), keys_from(7, 9)}});
    BOOST_TEST(client.keys("t").size() == 2);
  });
}

BOOST_AUTO_TEST_CASE(bad_limits_are_named) {
  with_service(1, 1, [](node&, parameter_client& client) {
    BOOST_TEST(client.begin_init());
    CHECK_THROWS("'admit_after'", client.init({.name = "t", .width = 1, .admit_after = 0}));
    CHECK_THROWS("'evict_after'", client.init({.name = "t", .width = 1, .evict_after = -1}));
    CHECK_THROWS("at least 64", client.init({.name = "t", .width = 1, .max_rows = 63}));
    CHECK_THROWS("is for tables", client.init("w", floats{1}, optimizer_options{.type = "rowwise_adagrad"}));
  });
}

BOOST_AUTO_TEST_CASE(an_edit_counts_in_a_step_that_is_skipped) {
  for (const bool own_optimizer : {false, true}) {
    cluster{{.nodes = 2}}.run([&](node& home) {
      training run{home,
                   {{"w", floats{0}}},
                   {.samples = 6,
                    .batch = 2,
                    .optimizer = {.rate = 1},
                    .own_optimizer = own_optimizer,
                    .tables = {{.name = "t", .width = 1, .bound = 0}},
                    .non_finite = non_finite::skip,
                    .save_state = [] { return std::string{}; },
                    .load_state = [](std::string_view) {}}};
      while (training_step* step = run.next()) {
        for (slice& part : step->slices()) {  // The rows are at fault, then the dense gradient, then neither.
          part.add_rows("t", key_list{1}, floats{step->index() == 0 && part.index() == 1 ? NAN : 1});
          part.gradients()[0] = step->index() == 1 && part.index() == 0 ? INFINITY : 0;
          part.load_rows("t", keys_from(5 + step->index(), 1), floats{static_cast<float>(part.index())});
          part.report(0);
        }
        BOOST_TEST((!own_optimizer || step->sums().has_non_finite_rows == (step->index() == 0)));
      }
      BOOST_TEST(values_of<float>(run.rows("t", key_list{1, 5, 6, 7})) == (floats{-1, 1, 1, 1}));
      home.barrier();
    });
  }
}

BOOST_AUTO_TEST_CASE(a_loop_with_its_own_optimizer_has_the_same_rows_on_any_layout) {
  witness seen;
  const training_options options = with_own_optimizer(witnessed_options(true));
  for (const auto& [trainers, shards] : {std::pair{1, 0}, {2, 0}, {3, 1}, {4, 3}}) {
    cluster{{.nodes = trainers + shards}}.run([&, count = trainers](node& home) {
      home.rank() < count ? seen.train(home, options) : host_shard(home);
    });
  }
}

BOOST_AUTO_TEST_CASE(a_large_table_saves_only_its_changes_and_every_kept_checkpoint_is_whole) {
  constexpr std::int64_t width = 1024;
  constexpr std::size_t rows = 4200;
  const key_list all = keys_from(0, rows + 100);
  const table_options table{.width = width, .evict_after = 100};
  std::map<std::filesystem::path, array> expected;
  cluster job{{.nodes = 3}};
  with_service(job, 1, [&](node& home, parameter_client& client) {
    start_table(client, table, {.checkpoints = {"saved"}});
    client.push({{"t", floats(rows * width, 1), keys_from(0, rows)}});
    for (std::uint64_t round = 0; round < 6; ++round) {
      client.push({{"t", floats(20 * width, 1), keys_from(rows - 40 + (10 * round), 20)}});
      client.remove_rows("t", keys_from(round, 1));
      const std::filesystem::path saved = client.save();
      expected[saved] = client.pull_rows("t", all).values;
      BOOST_TEST((own_bytes(home.disk(), saved) < 300'000) == (round >= 2));
    }
    const std::filesystem::path base = std::prev(expected.end(), 2)->first / "manifest.json";
    const std::vector<std::byte> text = home.disk().read_all(base);
    home.disk().write(base, std::span{text}.first(9));  // As if that step had been saved again.
    client.push({{"t", floats(width, 1), keys_from(50, 1)}});
    const std::filesystem::path saved = client.save();
    expected[saved] = client.pull_rows("t", all).values;
    BOOST_TEST(own_bytes(home.disk(), saved) > 16'000'000);
    home.disk().write(base, text);
  });
  const std::vector<std::filesystem::path> kept = list_checkpoints(job.disk(), "saved");
  BOOST_TEST(kept.size() == 3U);
  for (const std::filesystem::path& saved : kept) {
    cluster later{{.nodes = 4}};
    for (const std::string& name : job.disk().list(saved)) {
      later.disk().write(saved / name, job.disk().read_all(saved / name));
    }
    with_service(later, 1, [&](node&, parameter_client& client) {
      start_table(client, table, {.checkpoints = {"saved"}});
      BOOST_TEST(same_bits(client.pull_rows("t", all).values, expected.at(saved)));
    });
  }
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::test
