#pragma once

// The parts of the module `troupe._native`. It is private: the package's Python files are the API.

#include <troupe/kernels/operator_registry.hpp>
#include <troupe/python/native/arrays.hpp>
#include <troupe/python/native/options.hpp>
#include <troupe/runtime/node.hpp>

namespace troupe::python {

using held_node = held<node>;

/// The built-in operators, with the layers.
[[nodiscard]] const operator_registry& all_operators();

void bind_node(nb::module_& module);
void bind_group(nb::module_& module);
void bind_parameters(nb::module_& module);
void bind_training(nb::module_& module);
void bind_stored_model(nb::module_& module);
void bind_heap(nb::module_& module);
void bind_devices(nb::module_& module);
void bind_loader_worker(nb::module_& module);

}  // namespace troupe::python
