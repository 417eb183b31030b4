#pragma once

// The layers' arithmetic on one element or one sample. Unlike the optimizers' it may differ in the last bits
// between devices, whose exp, log and tanh do.

#include <troupe/kernels/arithmetic/host_device.hpp>

#include <cmath>
#include <cstdint>

namespace troupe {

enum class activation : std::uint8_t { relu, tanh, sigmoid };

TROUPE_HOST_DEVICE float activate(activation kind, float x) {
  if (kind == activation::relu) {
    return x < 0 ? 0.0F : x;  // NaN stays NaN.
  }
  return kind == activation::tanh ? std::tanh(x) : 1 / (1 + std::exp(-x));
}

/// The gradient of the input, from the output and its gradient.
TROUPE_HOST_DEVICE float activation_gradient(activation kind, float out, float upstream) {
  if (kind == activation::relu) {
    return out > 0 ? upstream : 0.0F;
  }
  return kind == activation::tanh ? upstream * (1 - (out * out)) : upstream * out * (1 - out);
}

/// A loss over a batch. Either `labels` or `targets` is null.
struct loss_batch {
  bool cross_entropy;  ///< Or else the squared error.
  const float* scores;
  const std::int64_t* labels;
  const float* targets;
  float* losses;
  float* slopes;
  std::int64_t samples;
  std::int64_t classes;

  /// Returns false, and writes nothing, if the sample's label is no class.
  [[nodiscard]] TROUPE_HOST_DEVICE bool evaluate(std::int64_t sample) const {
    if (labels != nullptr && (labels[sample] < 0 || labels[sample] >= classes)) {
      return false;
    }
    losses[sample] = cross_entropy ? cross_entropy_of(sample) : squared_error_of(sample);
    return true;
  }

  [[nodiscard]] TROUPE_HOST_DEVICE float cross_entropy_of(std::int64_t sample) const {
    const float* row = scores + (sample * classes);
    float* slope = slopes + (sample * classes);
    float largest = row[0];
    for (std::int64_t i = 1; i < classes; ++i) {
      largest = largest < row[i] ? row[i] : largest;
    }
    float total = 0;
    for (std::int64_t i = 0; i < classes; ++i) {
      slope[i] = std::exp(row[i] - largest);
      total += slope[i];
    }
    for (std::int64_t i = 0; i < classes; ++i) {
      slope[i] /= total;
    }
    slope[labels[sample]] -= 1;
    return std::log(total) - (row[labels[sample]] - largest);
  }

  [[nodiscard]] TROUPE_HOST_DEVICE float squared_error_of(std::int64_t sample) const {
    const std::int64_t first = sample * classes;
    const auto width = static_cast<float>(classes);
    float total = 0;
    for (std::int64_t i = 0; i < classes; ++i) {
      const float target = labels == nullptr ? targets[first + i] : static_cast<float>(i == labels[sample]);
      const float difference = scores[first + i] - target;
      total += difference * difference;
      slopes[first + i] = 2 * difference / width;
    }
    return total / width;
  }
};

}  // namespace troupe
