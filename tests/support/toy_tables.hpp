#pragma once

// The toy problem with a table beside it, clipping, two optimizers and state of the user's.

#include <troupe/actors/training/training.hpp>

#include <tests/support/toy_job.hpp>

namespace troupe::test {

inline training_options table_toy_options() {
  return {.samples = 23,
          .batch = 10,
          .epochs = 3,
          .slices = 7,
          .optimizer = {.type = "adam", .schedule = rate_schedule::cosine, .warm_up = 2},
          .tables = {{.name = "t",
                      .width = 3,
                      .seed = 5,
                      .optimizer = optimizer_options{.type = "adagrad", .rate = 0.1}}},
          .clip_norm = 1};
}

/// Gives all weights, all rows and the sum of all steps' losses. It calls `after_next` as the loop goes.
inline std::vector<double> train_table_toy(
    node& home, training_options options,
    const std::function<void(training&)>& after_next = [](training&) {}) {
  double losses = 0;
  options.save_state = [&] { return std::string{reinterpret_cast<const char*>(&losses), sizeof losses}; };
  options.load_state = [&](std::string_view bytes) {
    bytes.copy(reinterpret_cast<char*>(&losses), sizeof losses);
  };
  const std::vector<float> first(toy_size - 100, 0.5F);
  training run{home,
               {{"w", first},
                {"b", std::span{first}.first(100), optimizer_options{.type = "momentum", .group = "biases"}}},
               options};
  while (true) {
    training_step* step = run.next();
    losses += run.progress().loss_sum;
    after_next(run);
    if (step == nullptr) {
      break;
    }
    step->adjust({"biases", {{"rate", 0.1 / static_cast<double>(step->index() + 1)}}});
    for (slice& part : step->slices()) {
      std::vector<std::uint64_t> keys;
      for (const std::int64_t sample : part.samples()) {
        keys.insert(keys.end(),
                    {static_cast<std::uint64_t>(sample % 4), static_cast<std::uint64_t>(sample % 11)});
      }
      const array rows = run.rows("t", keys);
      std::vector<float> gradients(rows.size());
      const double loss = toy_backward(rows.values<float>(), part.samples(), gradients);
      part.add_rows("t", keys, gradients);
      part.report(loss + toy_backward(step->weights(), part.samples(), part.gradients()));
    }
  }
  std::vector<double> all{run.weights().begin(), run.weights().end()};
  const array rows = run.rows("t", std::vector<std::uint64_t>{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11});
  all.insert(all.end(), rows.values<float>().begin(), rows.values<float>().end());
  all.push_back(losses);
  return all;
}

}  // namespace troupe::test
