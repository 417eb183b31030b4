#pragma once

#include <troupe/actors/training/training.hpp>

#include <array>

/// Fits a slope and an intercept to points on y = 3x + 1. Every member of the job calls it.
inline std::array<float, 2> fit_line(troupe::node& node) {
  std::array<float, 2> line{};
  troupe::training run{node,
                       {{"line", line}},
                       {.samples = 100, .batch = 20, .epochs = 20, .slices = 4, .optimizer = {.rate = 0.5}}};
  while (troupe::training_step* step = run.next()) {
    for (troupe::slice& slice : step->slices()) {
      double loss_sum = 0;
      for (const std::int64_t sample : slice.samples()) {
        const float x = static_cast<float>(sample - 50) / 50;
        const float error = (step->weights()[0] * x) + step->weights()[1] - ((3 * x) + 1);
        slice.gradients()[0] += error * x;
        slice.gradients()[1] += error;
        loss_sum += error * error / 2;
      }
      slice.report(loss_sum);
    }
  }
  return {run.weights()[0], run.weights()[1]};
}
