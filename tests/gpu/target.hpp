#pragma once

// The device that the conformance suite runs on: the program's last argument, `cpu`, `fake` or `gpu`.

#include <troupe/actors/devices/device_manager.hpp>

namespace troupe::test {

[[nodiscard]] bool target_is_real_gpu();

/// "cpu" or "gpu".
[[nodiscard]] std::string target_name();

/// Starts the node's manager with that device and all operators.
device_manager start_target(node& home);

}  // namespace troupe::test
