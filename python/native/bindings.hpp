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

/// Lets any node of the job start Python's actors on this one.
void offer_python_actors(node& home);

void bind_node(nb::module_& module);
void bind_group(nb::module_& module);
void bind_parameters(nb::module_& module);
void bind_training(nb::module_& module);
void bind_stored_model(nb::module_& module);
void bind_lookups(nb::module_& module);
void bind_heap(nb::module_& module);
void bind_devices(nb::module_& module);
void bind_loader_worker(nb::module_& module);
void bind_futures(nb::module_& module);
void bind_handles(nb::module_& module);
void bind_calls(nb::module_& module);
void bind_python_actor(nb::module_& module);
void bind_local_job(nb::module_& module);
void bind_cluster(nb::module_& module);

}  // namespace troupe::python
