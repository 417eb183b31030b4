#pragma once

#include <troupe/kernels/operator_registry.hpp>

namespace troupe {

/// Adds `fc`, the activations and the losses, with their gradients. Link `troupe::layers` to use it.
void add_layers(operator_registry& registry);

}  // namespace troupe
