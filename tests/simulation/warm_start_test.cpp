#include <troupe/actors/checkpoints/format/safetensors.hpp>
#include <troupe/runtime/testing/boost_fixture.hpp>

#include <tests/support/checks.hpp>
#include <tests/support/toy_job.hpp>

#include <string>
#include <vector>

namespace troupe::test {
namespace {

using testing::cluster;

training_options adam_with_table(std::int64_t steps) {
  return {.batch = 4,
          .steps = steps,
          .slices = 2,
          .optimizer = {.type = "adam"},
          .tables = {{.name = "t", .width = 3}}};
}

/// Gradients that depend only on the weights, so that two runs in a row can match one.
void follow_weights(training& run) {
  const std::vector<std::uint64_t> keys{5, 6, 1ULL << 63U};
  while (training_step* step = run.next()) {
    for (slice& part : step->slices()) {
      std::ranges::copy(step->weights(), part.gradients().begin());
      part.add_rows("t", keys, run.rows("t", keys));
      part.report(0);
    }
  }
}

BOOST_FIXTURE_TEST_SUITE(warm_start_test, testing::boost_fixture)

BOOST_AUTO_TEST_CASE(with_its_optimizer_state_a_new_run_goes_on_as_the_old_one_would_have) {
  const std::vector<std::uint64_t> keys{5, 1ULL << 63U, 9};
  cluster{{.nodes = 3}}.run([&](node& home) {
    const auto train = [&](const training_options& options) {
      training run = start_toy(home, options);
      follow_weights(run);
      BOOST_TEST(run.unmatched().empty());
      return std::pair{array::copy_of(run.weights()), run.rows("t", keys)};
    };
    const auto whole = train(adam_with_table(7));
    training_options first = adam_with_table(4);
    first.checkpoints.folder = "first";
    const auto stored = train(first);
    const std::vector<std::string> files = home.disk().list("first");

    training_options second = adam_with_table(3);
    second.seed = 9;
    second.start_from = {"first", true};
    const auto continued = train(second);
    BOOST_TEST((same_bits(continued.first, whole.first) && same_bits(continued.second, whole.second)));

    second.start_from.optimizer_state = false;
    training run = start_toy(home, second);
    BOOST_TEST((same_bits(run.weights(), stored.first) && same_bits(run.rows("t", keys), stored.second)));
    follow_weights(run);
    BOOST_TEST(!same_bits(run.weights(), whole.first));
    BOOST_TEST(home.disk().list("first") == files);
  });
}

BOOST_AUTO_TEST_CASE(what_does_not_match_is_reported_and_keeps_its_first_values) {
  cluster job{{.nodes = 2}};
  save_tensors(job.disk(), "file",
               {tensor_of("same", std::vector{1.0, 2.0}), tensor_of("other", std::vector{3.0F}),
                tensor_of("gone", std::vector{4.0F}), tensor_of("t.keys", std::vector<std::uint64_t>{8}),
                tensor_of("t", array{std::vector{5.0F, 6.0F, 7.0F}}.reshaped({1, 3}))});
  job.run([](node& home) {
    const std::vector first{9.0F, 9.0F};
    training_options options = adam_with_table(1);
    options.start_from.source = "file";
    training run{home, {{"other", first}, {"same", first}, {"new", first}}, options};
    BOOST_TEST(same_bits(run.weights(), std::vector{9.0F, 9.0F, 1.0F, 2.0F, 9.0F, 9.0F}));
    BOOST_TEST(run.rows("t", std::vector<std::uint64_t>{8}).values<float>()[2] == 7);
    const std::vector<std::string> expected{"'other' is float32[1] there, which does not fit",
                                            "'new' is not there", "'gone' is only there"};
    BOOST_TEST(run.unmatched() == expected);
    follow_weights(run);
  });
}

BOOST_AUTO_TEST_CASE(a_source_of_no_use_is_refused_unless_the_run_resumes) {
  cluster job{{}};
  save_tensors(job.disk(), "folder/file", {tensor_of("v", std::vector{1.0F})});
  job.run([](node& home) {
    training_options options = adam_with_table(1);
    options.checkpoints.folder = "own";
    const auto start = [&](const char* source) {
      options.start_from.source = source;
      training run = start_toy(home, options);
      follow_weights(run);
    };
    CHECK_THROWS("absent does not exist", start("absent"));
    CHECK_THROWS("folder holds no checkpoint", start("folder"));
    CHECK_THROWS("nothing in folder/file fits this run: 'w' is not there", start("folder/file"));
    CHECK_THROWS("this run's own folder", start("own/"));
    start("");
    start("absent");
  });
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::test
