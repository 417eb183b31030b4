#pragma once

// The parts of the module `troupe._native`. It is private: the package's Python files are the API.

#include <troupe/kernels/operator_registry.hpp>
#include <troupe/python/native/arrays.hpp>
#include <troupe/python/native/options.hpp>
#include <troupe/runtime/node_core.hpp>

namespace troupe::python {

using held_node = held<node>;

/// A handle that stays valid after the node has left its job.
[[nodiscard]] inline std::shared_ptr<node> handle_of(node& home) {
  const std::shared_ptr<node_core> core = node_core::of(home).shared_from_this();
  return {core, &core->handle()};
}

/// The built-in operators, with the layers.
[[nodiscard]] const operator_registry& all_operators();

void bind_node(nb::module_& module);
void bind_group(nb::module_& module);
void bind_parameters(nb::module_& module);
void bind_training(nb::module_& module);
void bind_devices(nb::module_& module);
void bind_loader_worker(nb::module_& module);

}  // namespace troupe::python
