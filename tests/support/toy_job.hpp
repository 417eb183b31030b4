#pragma once

// A small least-squares problem whose sums depend on their order.

#include <troupe/actors/training/training.hpp>

#include <cmath>
#include <span>
#include <vector>

namespace troupe::test {

/// More than two blocks, so that three shards have a part each.
inline constexpr std::int64_t toy_size = 2100;

inline float toy_target(std::int64_t sample, std::size_t position) {
  const auto mixed = static_cast<std::uint32_t>((sample * 7919 + position * 104729) * 2654435761U);
  return std::ldexp(static_cast<float>(mixed >> 8U) - 0x1p23F, static_cast<int>(mixed % 8U) - 26);
}

/// Adds the gradient of the sum of (weight - target)^2 / 2, and returns that sum.
inline double toy_backward(std::span<const float> weights, std::span<const std::int64_t> samples,
                           std::span<float> gradients) {
  double loss = 0;
  for (const std::int64_t sample : samples) {
    for (std::size_t i = 0; i < weights.size(); ++i) {
      const float difference = weights[i] - toy_target(sample, i);
      gradients[i] += difference;
      loss += difference * difference / 2;
    }
  }
  return loss;
}

inline training start_toy(node& home, const training_options& options) {
  const std::vector<float> first(toy_size, 0.5F);
  return {home, {{"w", first}}, options};
}

inline void take_toy_step(training_step& step) {
  for (slice& part : step.slices()) {
    part.report(toy_backward(step.weights(), part.samples(), part.gradients()));
  }
}

inline std::vector<float> train_toy(node& home, const training_options& options) {
  training run = start_toy(home, options);
  while (training_step* step = run.next()) {
    take_toy_step(*step);
  }
  return {run.weights().begin(), run.weights().end()};
}

}  // namespace troupe::test
