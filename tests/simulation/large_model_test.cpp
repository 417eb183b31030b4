// Sharded weights, and weights and gradients of 16 bits.

#include <troupe/runtime/testing/boost_fixture.hpp>

#include <tests/support/checks.hpp>
#include <tests/support/layered_job.hpp>

#include <bit>
#include <chrono>
#include <cmath>

namespace troupe::test {
namespace {

using namespace std::chrono_literals;
using testing::cluster;
using enum element_type;

/// The seed picks the types and the clipping.
layered_job job_for(std::uint64_t seed) {
  layered_job job;
  job.types = std::array{std::vector{float32}, std::vector{bfloat16},
                         std::vector{float16, float32, bfloat16}}[seed % 3];
  job.options.gradient_type = seed % 2 == 0 ? float32 : bfloat16;
  job.options.clip_norm = seed % 5 == 0 ? std::optional{0.5} : std::nullopt;
  return job;
}

std::vector<float> alone_and_unsharded(layered_job job) {
  job.options.shard_weights = job.is_deferred = false;
  std::vector<float> weights;
  cluster{{}}.run([&](node& home) { weights = job.train(home); });
  return weights;
}

float rounded(float value) {
  return converted(converted(std::array{value}, bfloat16), float32).values<float>()[0];
}

float rounded_sum(std::span<const float> leaves) {
  const std::size_t left = std::bit_floor(leaves.size() - 1);
  return leaves.size() == 1 ? leaves[0]
                            : rounded(rounded_sum(leaves.first(left)) + rounded_sum(leaves.subspan(left)));
}

BOOST_FIXTURE_TEST_SUITE(large_model_test, testing::boost_fixture)

BOOST_AUTO_TEST_CASE(the_bits_depend_neither_on_sharding_nor_on_the_trainers) {
  for (std::uint64_t seed = 0; seed < 30; ++seed) {
    layered_job model = job_for(seed);
    const std::vector<float> expected = alone_and_unsharded(model);
    model.options.copies = seed % 4 == 0 ? 1 : 2;
    for (const bool is_sharded : {false, true}) {
      model.options.shard_weights = is_sharded;
      model.is_deferred = is_sharded && seed % 4 < 2;
      cluster{{.nodes = static_cast<int>(1 + (seed % 7)), .seed = seed, .shared_memory = seed % 8 < 4}}.run(
          [&](node& home) { BOOST_TEST(same_bits(model.train(home), expected), "seed " << seed); });
    }
  }
}

BOOST_AUTO_TEST_CASE(every_addition_of_bfloat16_gradients_is_rounded) {
  // Added as float32 and rounded once, they would give 262.
  const std::array leaves{256.0F, 1.0F, 1.0F, 0.0F, 1.0F, 1.0F, 2.0F};
  BOOST_TEST(rounded_sum(leaves) == 260);
  for (int variant = 0; variant < 16; ++variant) {
    cluster{{.nodes = 1 + (variant % 4)}}.run([&](node& home) {
      training_options options{.samples = 7, .batch = 7, .slices = 7, .optimizer = {.rate = 1}};
      options.copies = variant < 8 ? 1 : 2;
      options.shard_weights = variant % 8 >= 4;
      options.gradient_type = bfloat16;
      training run{home, {{"w", std::array{0.0F}}}, options};
      while (training_step* step = run.next()) {
        for (slice& part : step->slices()) {
          part.done("w", converted(std::array{leaves.at(part.index())}, bfloat16));
          part.report(0, part.index() == 0 ? 1 : 0);
        }
      }
      BOOST_TEST((options.shard_weights ? run.pull({"w"}).front().values<float>() : run.weights())[0] ==
                 -260);
    });
  }
}

BOOST_AUTO_TEST_CASE(masters_keep_what_16_bits_would_round_away_also_in_a_checkpoint) {
  cluster{{.nodes = 2}}.run([](node& home) {
    for (const std::int64_t steps : {3, 64}) {
      training_options options{.batch = 1, .steps = steps, .slices = 1, .optimizer = {.rate = 1.0 / 2048}};
      options.checkpoints.folder = "saved";
      training run{home, {{"w", converted(std::array{1.0F}, bfloat16)}}, options};
      while (training_step* step = run.next()) {
        for (slice& part : step->slices()) {
          part.gradients()[0] = -1;
          part.report(0);
        }
      }
      BOOST_TEST(converted(run.weight("w"), float32).values<float>()[0] == (steps == 3 ? 1 : 1.03125F));
    }
  });
}

BOOST_AUTO_TEST_CASE(the_bits_outlast_any_faults) {
  const testing::random_faults faults{
      .delays = 3, .freezes = 1, .crashes = 1, .restarts = 2, .from = 5ms, .until = 150ms, .longest = 30ms};
  for (const bool shared_memory : {false, true}) {
    int finished = 0;
    explore({.nodes = 5, .faults = faults, .failure_timeout = 20ms, .shared_memory = shared_memory}, 25,
            [&](cluster& job) {
              layered_job model = job_for(job.seed());
              model.options.shard_weights = job.seed() % 7 != 0;
              model.collects_slices = job.seed() % 4 == 0;
              model.options.checkpoints.folder = "saved";
              model.options.checkpoint_every = 1;
              const std::vector<float> expected = alone_and_unsharded(model);
              job.run([&] {
                const result<std::vector<float>> weights = detail::attempt([&] {
                  node home = node::join();
                  return model.train(home);
                });
                BOOST_TEST((!weights || weights.value().empty() || same_bits(weights.value(), expected)),
                           "seed " << job.seed());
                finished += weights && !weights.value().empty() ? 1 : 0;
              });
            });
    BOOST_TEST(finished > 50);
  }
}

BOOST_AUTO_TEST_CASE(one_loss_at_any_time_needs_no_checkpoint) {
  for (const bool shared_memory : {false, true}) {
    explore({.nodes = 3, .shared_memory = shared_memory}, 30, [&](cluster& job) {
      layered_job model = job_for(job.seed());
      model.options.shard_weights = true;
      model.collects_slices = job.seed() % 4 == 0;
      const std::vector<float> expected = alone_and_unsharded(model);
      int finished = 0;
      job.at(8ms + (job.seed() * 611us), [&] { job.crash(static_cast<int>(job.seed() % 3)); });
      job.run([&](node& home) { finished += same_bits(model.train(home), expected) ? 1 : 0; });
      BOOST_TEST(finished == 2, "seed " << job.seed());
    });
  }
}

BOOST_AUTO_TEST_CASE(a_gradient_that_is_not_finite_is_named) {
  cluster{{.nodes = 2}}.run([](node& home) {
    training run{home, {{"w", std::array{0.0F}}}, {.samples = 2, .batch = 2, .shard_weights = true}};
    for (slice& part : run.next()->slices()) {
      part.done("w", std::array{part.index() == 1 ? NAN : 0.0F});
      part.report(0);
    }
    CHECK_THROWS("the gradient of 'w' is not finite (nan) in slice 1", run.next());
  });
}

BOOST_AUTO_TEST_CASE(misuse_is_named) {
  cluster{{}}.run([](node& home) {
    layered_job model{.types = {bfloat16}, .is_deferred = true};
    CHECK_THROWS("need a function, and the option 'shard_weights'", model.start(home));
    model.is_deferred = false;
    {
      training whole = model.start(home);
      CHECK_THROWS("only a run with the option 'shard_weights'", whole.pull({"layer 0"}));
      CHECK_THROWS("some weights have 16 bits", whole.weights());
    }
    model.options.shard_weights = true;
    model.options.gradient_type = float16;
    CHECK_THROWS("must be float32 or bfloat16", model.start(home));
    model.options.gradient_type = float32;
    model.options.consistency = consistency::async();
    CHECK_THROWS("'consistency' cannot go with 'shard_weights'", model.start(home));
    const deferred_values too_short{{float32, {2}}, [] { return array{std::vector{1.0F}}; }};
    CHECK_THROWS(
        "the first values of 'w' are float32[1], and it is float32[2]",
        training{
            home, {{.name = "w", .deferred = too_short}}, {.samples = 1, .batch = 1, .shard_weights = true}});

    model.options.consistency = {};
    training run = model.start(home);
    slice& part = run.next()->slices()[0];
    CHECK_THROWS("so pull those that are needed", run.weight("layer 0"));
    CHECK_THROWS("unknown parameter 'layer 9'", run.pull({"layer 9"}));
    CHECK_THROWS("gradient by name", part.gradients());
    CHECK_THROWS("must be float32[3], not float32[1]", part.done("layer 2", std::array{1.0F}));
    part.done("layer 2");
    CHECK_THROWS("has left for its shard", part.gradient("layer 2"));
  });
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::test
