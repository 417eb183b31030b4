#pragma once

#include <chrono>

namespace troupe {

using duration = std::chrono::nanoseconds;

/// A reading of a node's clock, which is virtual in a simulation.
using time_point = std::chrono::time_point<std::chrono::steady_clock, duration>;

}  // namespace troupe
