#pragma once

// The families of built-in operators, and the checks that their inference functions share.

#include <troupe/kernels/arithmetic/sum_tree.hpp>
#include <troupe/kernels/operator_registry.hpp>
#include <troupe/messages/text/fail.hpp>

#include <numeric>
#include <string_view>

namespace troupe {

void add_arithmetic(operator_registry& registry);
void add_optimizers(operator_registry& registry);
void add_square_sums(operator_registry& registry);
void add_find_non_finite(operator_registry& registry);
void add_activations(operator_registry& registry);
void add_losses(operator_registry& registry);

/// The attribute that gives each input's place in the fixed tree.
void add_positions(schema_builder& schema);
void check_positions(const operands<array_spec>& specs);

/// Throws unless they rise.
[[nodiscard]] std::vector<std::int64_t> positions_of_inputs(const operation& op);

/// What the optimizers and square_sums share: the input Gradients, and the attributes that say how to sum
/// them.
void add_gradients(schema_builder& schema);

/// Throws unless `model`, which is in `slot`, is float32 or float64, and all gradients are like it.
void check_gradients(const operands<array_spec>& specs, std::string_view slot, const array_spec& model);

[[nodiscard]] inline std::vector<const array_view*> pointers_to(std::span<const array_view> views) {
  std::vector<const array_view*> all(views.size());
  std::iota(all.begin(), all.end(), views.data());
  return all;
}

/// Addresses in the memory of any device.
[[nodiscard]] inline const float* floats_of(const array_view& view) {
  return reinterpret_cast<const float*>(view.data());
}

[[nodiscard]] inline float* writable_floats_of(const array_view& view) {
  return reinterpret_cast<float*>(view.writable_data());
}

inline void expect_spec(std::string_view slot, const array_spec& given, const array_spec& wanted) {
  if (given != wanted) {
    refuse("'{}' is {}, but must be {}", slot, to_string(given), to_string(wanted));
  }
}

inline void expect_float32(std::string_view slot, const array_spec& given) {
  expect_spec(slot, given, {element_type::float32, given.shape});
}

inline void expect_matrix(std::string_view slot, const array_spec& given) {
  if (given.type != element_type::float32 || given.shape.size() != 2) {
    refuse("'{}' is {}, but must be a matrix of float32", slot, to_string(given));
  }
}

}  // namespace troupe
