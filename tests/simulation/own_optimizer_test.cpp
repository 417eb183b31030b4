// Loops that update the weights themselves. The chaos tests have them too.

#include <troupe/runtime/testing/boost_fixture.hpp>

#include <tests/support/checks.hpp>
#include <tests/support/toy_job.hpp>

#include <chrono>
#include <string>
#include <vector>

namespace troupe::test {
namespace {

using namespace std::chrono_literals;
using testing::cluster;

/// Gradient descent on weights that are its whole state.
struct descent {
  explicit descent(float first, std::size_t size = toy_size) : weights(size, first) {}

  training start(node& home, training_options options) {
    options.own_optimizer = true;
    options.save_state = [this] {
      ++saves;
      return std::string{reinterpret_cast<const char*>(weights.data()), weights.size() * sizeof(float)};
    };
    options.load_state = [this](std::string_view bytes) {
      bytes.copy(reinterpret_cast<char*>(weights.data()), bytes.size());
    };
    return {home, {{"w", weights}}, options};
  }

  void take(training_step& step) {
    for (slice& part : step.slices()) {
      const double loss = toy_backward(weights, part.samples(), part.gradients());
      part.done("w");
      part.report(loss);
    }
    const auto count = static_cast<float>(step.sums().weight);
    std::ranges::transform(weights, step.sum("w").values<float>(), weights.begin(),
                           [count](float weight, float sum) { return weight - (0.25F * (sum / count)); });
  }

  std::vector<float> train(node& home, const training_options& options) {
    training run = start(home, options);
    while (training_step* step = run.next()) {
      take(*step);
    }
    return weights;
  }

  std::vector<float> weights;
  int saves = 0;
};

training_options few_steps() {
  return {.samples = 23, .batch = 7, .epochs = 3, .slices = 5, .optimizer = {.rate = 0.25}};
}

BOOST_FIXTURE_TEST_SUITE(own_optimizer_test, testing::boost_fixture)

BOOST_AUTO_TEST_CASE(the_sums_are_those_that_the_shards_apply_on_any_number_of_trainers) {
  std::vector<float> expected;
  cluster{{}}.run([&](node& home) { expected = train_toy(home, few_steps()); });
  for (int nodes = 1; nodes <= 7; ++nodes) {
    cluster job{{.nodes = nodes, .shared_memory = nodes % 2 == 0}};
    job.run([&](node& home) {
      descent own{0.5F};
      BOOST_TEST(same_bits(own.train(home, few_steps()), expected));
      BOOST_TEST(own.saves == (home.rank() < 2 ? 1 : 0));  // For a newcomer to a later run.
    });
  }
}

BOOST_AUTO_TEST_CASE(the_first_trainers_first_weights_count) {
  std::vector<float> expected;
  cluster{{}}.run([&](node& home) { expected = descent{1}.train(home, few_steps()); });
  explore({.nodes = 3}, 10, [&](cluster& job) {
    job.run([&](node& home) {
      BOOST_TEST(same_bits(descent{static_cast<float>(1 + home.rank())}.train(home, few_steps()), expected));
    });
  });
}

BOOST_AUTO_TEST_CASE(one_trainer_goes_on_when_all_others_are_lost_at_once) {
  constexpr std::size_t size = 40'000;
  std::vector<float> expected;
  cluster{{}}.run([&](node& home) { expected = descent{0.5F, size}.train(home, few_steps()); });
  for (const bool shared_memory : {false, true}) {
    explore({.nodes = 4, .shared_memory = shared_memory}, 25, [&](cluster& job) {
      const auto survivor = static_cast<int>(job.seed() % 4);
      int finished = 0;
      job.run([&](node& home) {
        descent own{0.5F, size};
        training run = own.start(home, few_steps());
        for (int other = 1; other < 4 && home.rank() == survivor; ++other) {
          job.at(job.elapsed() + 1ms + (job.seed() * 37us),
                 [&job, lost = (survivor + other) % 4] { job.crash(lost); });
        }
        std::int64_t steps = 0;
        while (training_step* step = run.next()) {
          BOOST_TEST(step->index() == steps++);
          own.take(*step);
          home.sleep(300us);
        }
        finished += same_bits(own.weights, expected) ? 1 : 0;
      });
      BOOST_TEST(finished == 1);
    });
  }
}

BOOST_AUTO_TEST_CASE(loops_that_all_stop_early_all_have_that_step) {
  explore({.nodes = 3, .faults = {.delays = 6, .until = 8ms, .longest = 3ms}}, 100, [](cluster& job) {
    job.run([&](node& home) {
      if (job.seed() % 2 == 0) {
        descent own{0.5F};
        training run = own.start(home, few_steps());
        own.take(*run.next());
        own.take(*run.next());
        return;
      }
      training run = start_toy(home, few_steps());
      take_toy_step(*run.next());
      BOOST_TEST(run.next()->index() == 1);
    });
  });
}

BOOST_AUTO_TEST_CASE(misuse_is_named) {
  cluster{{}}.run([](node& home) {
    descent own{0.5F};
    CHECK_THROWS("'clip_norm' needs the shards' optimizers",
                 own.start(home, {.samples = 1, .batch = 1, .clip_norm = 1}));
    CHECK_THROWS("needs 'save_state'", start_toy(home, {.samples = 1, .batch = 1, .own_optimizer = true}));
    CHECK_THROWS("cannot go together", start_toy(home, {.batch = 1, .epochs = 2, .steps = 3}));
    training run = own.start(home, few_steps());
    CHECK_THROWS("keeps the weights itself", run.weights());
    CHECK_THROWS("needs the blocking", run.next_async().get());
    training_step* step = run.next();
    CHECK_THROWS("reached their end", step->sums());
    CHECK_THROWS("the shards and the loop hold them", step->slices()[0].overwrite("w", own.weights));
  });
}

// A stream is the natural numbers from 1000 times its slice's index, and the weight adds up what is read.
BOOST_AUTO_TEST_CASE(a_stream_loses_and_repeats_no_sample_through_a_loss_and_a_resume) {
  explore({.nodes = 3}, 30, [](cluster& job) {
    job.at(6ms + (job.seed() * 90us), [&] { job.crash(static_cast<int>(job.seed() % 3)); });
    job.run([&](node& home) {
      for (const std::int64_t steps : {8, 13}) {
        training_options options{.batch = 8, .steps = steps, .slices = 4, .optimizer = {.rate = 8}};
        options.checkpoints.folder = "saved";
        training run{home, {{"w", std::vector{0.0F}}}, options};
        BOOST_TEST(run.progress().steps == (steps == 8 ? 0 : 8));
        while (training_step* step = run.next()) {
          for (slice& part : step->slices()) {
            const std::int64_t next =
                part.position().empty() ? 1000 * part.index() : std::stoll(part.position());
            BOOST_TEST(part.samples().size() == 2);
            part.gradients()[0] = static_cast<float>(-next - (next + 1));
            part.move_to(std::to_string(next + 2));
            part.report(0);
          }
        }
        BOOST_TEST(run.weights()[0] ==
                   static_cast<float>((2 * steps * 6000) + (4 * steps * ((2 * steps) - 1))));
      }
    });
  });
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::test
