#pragma once

#include <troupe/kernels/operator_registry.hpp>

#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace troupe {

/// What an operator's gradient function is given. It reads names here and adds operators.
class derivation {
public:
  virtual ~derivation() = default;

  /// The operation to differentiate.
  [[nodiscard]] virtual const operation& forward() const = 0;

  [[nodiscard]] virtual const array_spec& spec_of(const std::string& variable) const = 0;

  /// The variable that holds the gradient of the output in `slot`.
  [[nodiscard]] virtual std::string output_gradient(std::string_view slot, std::size_t index = 0) = 0;

  /// The variables to write the gradients of the inputs in `slot` to, each `unused_name` if nobody needs it.
  /// One that is never written counts as zero.
  [[nodiscard]] virtual std::vector<std::string> input_gradients(std::string_view slot) const = 0;

  /// Appends an operator to the backward pass, unless all its outputs are unused.
  virtual void add(std::string_view type, const std::vector<argument>& arguments) = 0;
};

/// The variable in which a backward pass leaves the gradient of `variable`.
[[nodiscard]] std::string gradient_name(std::string_view variable);

/// The operators that, run after `forward`, compute the gradient of the sum of `loss`'s elements for each of
/// `parameters`. `given` has the spec of every variable that `forward` reads without writing it first.
///
/// `forward` may write each variable once. Its temporary outputs are given names, because the backward pass
/// may read them.
///
/// For a stage of a pipeline, `loss` is the stage's output, and `incoming` names the variable in which its
/// gradient arrives: `gradient_name(loss)` saves a copy. To pass a gradient on, list the stage's input among
/// `parameters`.
[[nodiscard]] std::vector<operator_descriptor> derive_backward(const operator_registry& registry,
                                                               std::vector<operator_descriptor>& forward,
                                                               std::map<std::string, array_spec> given,
                                                               const std::string& loss,
                                                               const std::vector<std::string>& parameters,
                                                               const std::string& incoming = {});

}  // namespace troupe
