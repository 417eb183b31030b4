#pragma once

#include <troupe/kernels/arithmetic/host_device.hpp>

#include <cstdint>

namespace troupe {

/// The optimizers' arithmetic; update_rules.inc defines each.
enum class update_rule : std::uint8_t { sgd, momentum, nesterov, adagrad, adadelta, rmsprop, adam, adamw };

/// How many arrays of state a rule keeps beside the weights.
constexpr int state_count(update_rule rule) {
  if (rule == update_rule::adadelta || rule == update_rule::adam || rule == update_rule::adamw) {
    return 2;
  }
  return rule == update_rule::sgd ? 0 : 1;
}

/// One step's constants, worked out in double and rounded once. `V` is a float type, or a vector of equal
/// ones.
template <class V>
struct update_constants {
  V divisor;  ///< The summed gradient is divided by this.
  V rate;     ///< For Adam, divided by the first bias correction.
  V decay;    ///< Weight decay; for AdamW, the factor 1 - rate * weight decay.
  V epsilon;
  V keep_first;  ///< The share of the first state that a step keeps.
  V take_first;  ///< 1 - keep_first.
  V keep_second;
  V take_second;
  V root_scale;  ///< For Adam, 1 / sqrt(second bias correction).
  bool has_decay;
  bool multiplies;  ///< `divisor` is the reciprocal of a power of two, which gives the same bits sooner.
};

}  // namespace troupe
