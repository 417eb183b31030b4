// The arithmetic of one optimizer step on one element, or on one vector of elements. The formulas are
// PyTorch's. Every operation is a single IEEE operation, in the order written.
//
// Code for an instruction set must be compiled inside that set's namespace, so this file is included once in
// each, after update_rule.hpp and a function `root` that takes the square root of a V.

/// The step's mean gradient, with the weight decay unless that is decoupled.
template <bool Decouples = false, class V>
TROUPE_HOST_DEVICE V gradient_of(const update_constants<V>& c, V gradient_sum, V weight) {
  const V gradient = c.multiplies ? gradient_sum * c.divisor : gradient_sum / c.divisor;
  return c.has_decay && !Decouples ? gradient + (c.decay * weight) : gradient;
}

template <update_rule Rule, class V>
TROUPE_HOST_DEVICE void apply_rule(const update_constants<V>& c, V gradient_sum, V& weight, V& first,
                                   V& second) {
  const V gradient = gradient_of<Rule == update_rule::adamw>(c, gradient_sum, weight);
  if (Rule == update_rule::adamw && c.has_decay) {
    weight = weight * c.decay;
  }

  V direction = gradient;
  if constexpr (Rule == update_rule::momentum || Rule == update_rule::nesterov) {
    first = (c.keep_first * first) + gradient;
    direction = Rule == update_rule::nesterov ? gradient + (c.keep_first * first) : first;
  } else if constexpr (Rule == update_rule::adagrad) {
    first = first + (gradient * gradient);
    direction = gradient / (root(first) + c.epsilon);
  } else if constexpr (Rule == update_rule::rmsprop) {
    first = (c.keep_first * first) + ((c.take_first * gradient) * gradient);
    direction = gradient / (root(first) + c.epsilon);
  } else if constexpr (Rule == update_rule::adadelta) {
    first = (c.keep_first * first) + ((c.take_first * gradient) * gradient);
    direction = (root(second + c.epsilon) / root(first + c.epsilon)) * gradient;
    second = (c.keep_first * second) + ((c.take_first * direction) * direction);
  } else if constexpr (Rule == update_rule::adam || Rule == update_rule::adamw) {
    first = first + (c.take_first * (gradient - first));
    second = (c.keep_second * second) + ((c.take_second * gradient) * gradient);
    direction = first / ((root(second) * c.root_scale) + c.epsilon);
  }
  weight = weight - (c.rate * direction);
}
