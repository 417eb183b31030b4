#pragma once

// The families of built-in operators, and the checks that their inference functions share.

#include <troupe/kernels/operator_registry.hpp>
#include <troupe/messages/fail.hpp>

#include <string_view>

namespace troupe {

void add_arithmetic(operator_registry& registry);
void add_optimizers(operator_registry& registry);
void add_fully_connected(operator_registry& registry);
void add_activations(operator_registry& registry);
void add_losses(operator_registry& registry);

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
