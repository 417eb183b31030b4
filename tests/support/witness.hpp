#pragma once

// A toy run that checks, at every step, that it sees what an undisturbed one saw.

#include <troupe/actors/training/training.hpp>

#include <boost/test/unit_test.hpp>
#include <tests/support/checks.hpp>
#include <tests/support/toy_job.hpp>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>
#include <map>
#include <numeric>
#include <string>
#include <vector>

namespace troupe::test {

inline training_options witnessed_options(bool with_table) {
  training_options options{
      .samples = 11, .batch = 4, .epochs = 6, .slices = 4, .optimizer = {.type = "adam"}};
  if (with_table) {
    options.tables = {{.name = "t",
                       .width = 2,
                       .optimizer = optimizer_options{.type = "adagrad", .rate = 0.1},
                       .admit_after = 2,
                       .evict_after = 5,
                       .max_rows = 64}};
    options.clip_norm = 1;
  }
  return options;
}

inline training_options with_own_optimizer(training_options options) {
  options.own_optimizer = true;
  options.clip_norm.reset();
  return options;
}

class witness {
public:
  /// A loop that takes its slices as a plain span gets those of a lost trainer in a step of their own.
  bool takes_span = false;
  /// How often a trainer that had taken a step has been given a state.
  int setbacks = 0;

  /// The first run that it sees is the undisturbed one. Later ones are checked against that.
  void train(node& home, training_options options,
             const std::function<void(training&, training_step*)>& after_next = nullptr) {
    std::vector<float> state(toy_size + 1, 0.5F);  // An own optimizer's weights, and then the losses.
    const std::span own_weights = std::span{state}.first(toy_size);
    bool has_begun = false;
    options.save_state = [&] {
      return std::string{reinterpret_cast<const char*>(state.data()), 4 * state.size()};
    };
    options.load_state = [&](std::string_view bytes) {
      bytes.copy(reinterpret_cast<char*>(state.data()), bytes.size());
      setbacks += has_begun ? 1 : 0;
    };
    const bool with_table = !options.tables.empty();
    training run = start_toy(home, options);
    for (bool more = true; more;) {
      training_step* step = run.next();
      more = step != nullptr;
      has_begun = true;
      state.back() += static_cast<float>(run.progress().loss_sum);
      const std::span<const float> weights = options.own_optimizer ? own_weights : run.weights();
      const std::string when = " after step " + std::to_string(run.progress().steps);
      check("the weights" + when, weights);
      check("the user's state" + when, state);
      if (after_next) {
        after_next(run, step);
      }
      if (run.progress().ended_epoch() && (!more || !step->is_replay())) {
        evaluate(run, weights, with_table, when);
      }
      if (more) {
        take_step(run, *step, weights, options);
      }
      if (more && options.own_optimizer) {
        std::ranges::transform(own_weights, step->sums().gradients.values<float>(), own_weights.begin(),
                               [](float weight, float sum) { return weight - (sum / 64); });
      }
    }
    if (with_table) {
      std::vector<std::uint64_t> keys(40);
      std::iota(keys.begin(), keys.end(), 0);
      check("the final rows", run.rows("t", keys));
      check("the final keys", run.keys("t"));
    }
  }

private:
  void check(const std::string& what, const array_view& values) {
    const auto [first, added] = seen_.try_emplace(what);
    if (added) {
      first->second = array::copy_of(values);
    }
    BOOST_CHECK_MESSAGE(same_bits(first->second, values), what << " differ from the undisturbed run's");
  }

  void evaluate(training& run, std::span<const float> weights, bool with_table, const std::string& when) {
    const std::vector<double> sums = run.evaluate(9, 2, [&](std::int64_t first, std::int64_t /*count*/) {
      const std::vector key{static_cast<std::uint64_t>(first)};
      return std::vector{(weights[first] / 3.0) + (with_table ? run.rows("t", key).values<float>()[0] : 0)};
    });
    if (run.interrupted()) {
      BOOST_CHECK(with_table && std::isnan(sums.at(0)));
    } else {
      check("the metrics" + when, sums);
    }
  }

  void take_step(training& run, training_step& step, std::span<const float> weights,
                 const training_options& options) {
    const auto take = [&](slice& part) {
      const std::string where =
          " of slice " + std::to_string(part.index()) + " in step " + std::to_string(step.index());
      check("the position" + where, part.position());
      part.move_to(part.position() + std::to_string(part.samples()[0]));
      if (!options.own_optimizer && step.index() % 5 == 3 && part.index() == 1) {
        part.overwrite("w", std::vector(toy_size, weights[7]));
      }
      learn(run, step, weights, part, !options.tables.empty());
    };
    if (takes_span && !options.own_optimizer) {
      std::ranges::for_each(step.slices().subspan(0), take);
    } else {
      std::ranges::for_each(step.slices(), take);
    }
  }

  static void learn(training& run, const training_step& step, std::span<const float> weights, slice& part,
                    bool with_table) {
    double loss = toy_backward(weights, part.samples(), part.gradients());
    if (step.index() % 2 == 0) {
      part.done("w");
    }
    if (with_table) {  // An old row, and one that is new in this step.
      const std::vector keys{static_cast<std::uint64_t>(part.samples()[0] % 5),
                             static_cast<std::uint64_t>(step.index() + part.index() + 5)};
      const array rows = run.rows("t", keys);
      std::vector<float> gradients(rows.size());
      loss += toy_backward(rows.values<float>(), part.samples(), gradients);
      part.add_rows("t", keys, gradients);
      if (step.index() % 4 == 1 && part.index() == 2) {
        part.load_rows("t", std::vector{keys[1] + 9}, std::span{gradients}.first(2));
        part.remove_rows("t", std::span{keys}.first(1));
      }
    }
    part.report(loss);
  }

  std::map<std::string, array> seen_;
};

}  // namespace troupe::test
