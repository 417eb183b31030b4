#include <troupe/runtime/actor.hpp>
#include <troupe/runtime/testing/boost_fixture.hpp>

#include <tests/support/checks.hpp>
#include <tests/support/test.pb.h>
#include <tests/support/toy_job.hpp>

#include <numeric>

namespace troupe::test {
namespace {

using namespace std::chrono_literals;
using testing::cluster;
using floats = std::vector<float>;

training_options usual() {
  return {.samples = 23, .batch = 10, .epochs = 2, .slices = 7, .optimizer = {.type = "adam"}};
}

/// The weights of the first trainer, after checking that the others have the same.
floats weights_after(const testing::cluster_options& layout, int trainers, const training_options& options) {
  std::vector<floats> all(trainers);
  cluster{layout}.run([&](node& home) {
    if (home.rank() < trainers) {
      all[home.rank()] = train_toy(home, options);
    } else {
      host_shard(home);
    }
  });
  BOOST_TEST(std::ranges::all_of(all, [&](const floats& weights) { return same_bits(weights, all[0]); }));
  return all[0];
}

/// The same loop, driven by events.
struct training_actor {
  using interface = actor<takes<Get>>;

  training_actor(actor_context& context, floats& outcome) : self{context}, weights{outcome} {
    training::start_async(self, {{"w", floats(toy_size, 0.5F)}}, usual())
        .then(self, [this](training started) {
          run.emplace(std::move(started));
          advance();
        });
  }

  void advance() {
    run->next_async().then(self, [this](training_step* step) {
      if (step != nullptr) {
        take_toy_step(*step);
        advance();
      } else {
        weights.assign(run->weights().begin(), run->weights().end());
        self.quit();
      }
    });
  }

  static interface::behavior_type make_behavior() {
    return {[](const message<Get>&) {}};
  }

  actor_context& self;
  floats& weights;
  std::optional<training> run;
};

BOOST_FIXTURE_TEST_SUITE(training_test, testing::boost_fixture)

BOOST_AUTO_TEST_CASE(the_weights_depend_on_neither_trainers_nor_shards_nor_timing) {
  CHECK_PROPERTY([](std::uint64_t seed) {
    training_options options = usual();
    options.batch = *rc::gen::inRange(4, 30);
    options.slices = *rc::gen::inRange(5, 20);
    options.seed = seed;
    const int trainers = *rc::gen::element(1, 2, 3, 5);
    const testing::random_faults faults{
        .delays = 2, .partitions = 1, .freezes = 2, .until = 10ms, .longest = 3ms};
    const floats alone = weights_after({}, 1, options);
    RC_ASSERT(same_bits(
        alone, weights_after({.nodes = trainers + *rc::gen::element(0, 1, 4), .seed = seed, .faults = faults},
                             trainers, options)));
  });
}

BOOST_AUTO_TEST_CASE(but_they_do_depend_on_the_slices) {
  training_options other = usual();
  other.slices = 3;
  BOOST_TEST(!same_bits(weights_after({}, 1, usual()), weights_after({}, 1, other)));
}

BOOST_AUTO_TEST_CASE(sgd_on_unequal_slices_is_one_step_on_the_whole_batch) {
  const floats trained =
      weights_after({.nodes = 2}, 2, {.samples = 11, .batch = 11, .slices = 4, .optimizer = {.rate = 0.25}});
  for (std::size_t i = 0; i < trained.size(); ++i) {
    double gradient = 0;
    for (std::int64_t sample = 0; sample < 11; ++sample) {
      gradient += (0.5 - toy_target(sample, i)) / 11;
    }
    BOOST_TEST(std::abs(trained[i] - (0.5 - (0.25 * gradient))) < 1e-6);
  }
}

BOOST_AUTO_TEST_CASE(the_step_divides_by_the_reported_weight) {
  cluster{{.nodes = 2}}.run([](node& home) {
    training run{home,
                 {{"w", floats{static_cast<float>(home.rank())}}},
                 {.samples = 2, .batch = 2, .epochs = 2, .optimizer = {.rate = 1}}};
    while (training_step* step = run.next()) {
      slice& part = step->slices().front();
      part.gradient("w").at<float>({0}) = 6;
      part.report(1, step->index() == 0 ? 3.0 * home.rank()
                                        : 0.0);  // The second step has no weight, and changes nothing.
    }
    BOOST_TEST(run.weight("w").at<const float>({0}) == -4);  // From the first trainer's 0.
    BOOST_TEST(run.progress().steps == 2);
  });
}

BOOST_AUTO_TEST_CASE(an_actor_can_drive_the_loop) {
  const floats expected = weights_after({}, 1, usual());
  explore({.nodes = 3}, 10, [&](cluster& job) {
    job.run([&](node& home) {
      floats weights;
      await_end(home, spawn<training_actor>(home, weights));
      BOOST_TEST(same_bits(weights, expected));
    });
  });
}

BOOST_AUTO_TEST_CASE(slices_can_be_looked_up_ahead_and_metrics_are_summed) {
  std::vector<double> alone;
  for (const int nodes : {1, 3, 5}) {
    cluster{{.nodes = nodes}}.run([&](node& home) {
      training run = start_toy(home, usual());
      std::vector<slice_plan> expected = run.upcoming(0);
      while (training_step* step = run.next()) {
        BOOST_TEST(
            std::ranges::equal(step->slices(), expected, [](const slice& part, const slice_plan& plan) {
              return std::ranges::equal(part.samples(), plan.samples) && part.seed() == plan.seed &&
                     part.epoch() == plan.epoch;
            }));
        expected = run.upcoming(step->index() + 1);
        take_toy_step(*step);
      }
      const std::vector<double> sums = run.evaluate(25, 7, [&](std::int64_t first, std::int64_t count) {
        return std::vector{static_cast<double>(count), run.weights()[first] / 3.0};
      });
      alone = nodes == 1 ? sums : alone;
      BOOST_TEST(sums.at(0) == 25);
      BOOST_TEST(sums == alone);
    });
  }
}

BOOST_AUTO_TEST_CASE(trainers_that_disagree_about_an_evaluation_are_told) {
  explore({.nodes = 2}, 10, [](cluster& job) {
    job.run([&](node& home) {
      training run = start_toy(home, usual());
      const auto evaluate = [&] {
        run.evaluate(10 + home.rank(), 5, [](auto...) { return std::vector{1.0}; });
      };
      take_toy_step(*run.next());
      if (job.seed() % 2 == 0) {
        CHECK_THROWS("trainer 0 evaluates 10 samples in slices of 5, and trainer 1 evaluates 11", evaluate());
      } else {
        CHECK_THROWS("trainer 1 evaluates while trainer 0 takes a step",
                     home.rank() == 0 ? static_cast<void>(run.next()) : evaluate());
      }
    });
  });
}

BOOST_AUTO_TEST_CASE(a_gradient_that_is_not_finite_stops_everyone_and_changes_nothing) {
  explore({.nodes = 3}, 10, [](cluster& job) {
    job.run([](node& home) {
      training run = start_toy(home, usual());
      for (slice& part : run.next()->slices()) {
        std::ranges::fill(part.gradients(), 1.0F);
        part.gradients().back() = part.index() == 3 ? NAN : 1;
        part.report(0);
      }
      CHECK_THROWS("step 0: ", run.next());
      BOOST_TEST(std::ranges::count(run.weights(), 0.5F) == toy_size);
      CHECK_THROWS("the run has failed", run.next());
    });
  });
}

BOOST_AUTO_TEST_CASE(every_trainer_hears_the_cause_of_an_objection) {
  explore({.nodes = 4}, 50, [](cluster& job) {
    job.run([](node& home) {
      training run = start_toy(home, usual());
      for (slice& part : run.next()->slices()) {
        part.report(part.index() == 3 ? INFINITY : 0);
      }
      CHECK_THROWS("the loss is not finite (inf) in slice 3 on rank 1", run.next());
    });
  });
}

BOOST_AUTO_TEST_CASE(a_parameter_that_all_slices_omit_is_left_out_of_the_step) {
  for (const int nodes : {1, 2, 4}) {
    cluster{{.nodes = nodes}}.run([](node& home) {
      const floats zeros(1500);
      training run{home,
                   {{"a", zeros}, {"b", zeros}, {"c", zeros}},
                   {.samples = 3,
                    .batch = 3,
                    .epochs = 3,
                    .slices = 3,
                    .optimizer = {.type = "momentum", .rate = 1, .settings = {{"momentum", 0.5}}}}};
      while (training_step* step = run.next()) {
        for (slice& part : step->slices()) {
          std::ranges::fill(part.gradients(), 3.0F);
          // All have b in step 0, none in step 1, and one in step 2.
          if (step->index() == 1 || (step->index() == 2 && part.index() != 1)) {
            std::ranges::fill(part.gradient("b").values<float>(), 0.0F);
            part.omit("b");
          }
          part.report(0);
        }
      }
      floats expected(4500, -3 - 4.5F - 5.25F);
      std::fill_n(expected.begin() + 1500, 1500, -3 - 2.5F);
      BOOST_TEST(std::ranges::equal(run.weights(), expected));
    });
  }
}

BOOST_AUTO_TEST_CASE(the_first_trainers_bytes_reach_all) {
  cluster{{.nodes = 3}}.run([](node& home) {
    training run = start_toy(home, usual());
    std::string expected;
    while (training_step* step = run.next()) {
      BOOST_TEST(run.shared() == expected);
      expected.clear();
      if (step->index() != 2) {
        step->share(std::to_string(step->index() + home.rank()));
        expected = std::to_string(step->index());
      }
      take_toy_step(*step);
    }
    BOOST_TEST(run.shared() == "5");
  });
}

BOOST_AUTO_TEST_CASE(mistakes_are_named) {
  cluster{{.nodes = 2}}.run([](node& home) {
    CHECK_THROWS("'batch' must be at least 1", start_toy(home, {.samples = 1}));
    CHECK_THROWS("did you mean 'adam'",
                 start_toy(home, {.samples = 1, .batch = 1, .optimizer = {.type = "adm"}}));
    CHECK_THROWS("ranks 0 and 1 give different parameters or options (modified: batch: 1 -> 2)",
                 start_toy(home, {.samples = 4, .batch = home.rank() + 1}));
    CHECK_THROWS("settings[data]",
                 start_toy(home, {.samples = 1,
                                  .batch = 1,
                                  .checkpoints = {.settings = {{"data", std::to_string(home.rank())}}}}));
    CHECK_THROWS("no device fits '/device:GPU:*'",
                 start_toy(home, {.samples = 1, .batch = 1, .shard_device = "gpu"}));

    CHECK_THROWS("'alignment' must be a power of two",
                 start_toy(home, {.samples = 1, .batch = 1, .alignment = 24}));
    CHECK_THROWS("must be on its own node",
                 start_toy(home, {.samples = 1, .batch = 1, .shard_device = "/task:0/cpu:0"}));
    training run = start_toy(home, usual());
    training_step* step = run.next();
    CHECK_THROWS("has not been reported", run.next());
    CHECK_THROWS("unknown parameter 'v'", step->weight("v"));
    take_toy_step(*step);
    CHECK_THROWS("reported already", step->slices().front().report(0));
    if (home.rank() == 0) {
      CHECK_THROWS("its loop ended after 0 of 6 steps", run.next());
    }
  });
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::test
