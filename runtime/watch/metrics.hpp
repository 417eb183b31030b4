#pragma once

#include <troupe/runtime/node_core.hpp>

namespace troupe {

/// Serves the job's status to Prometheus at the address of its setting `metrics`, until the head leaves.
void serve_metrics(node_core& head);

}  // namespace troupe
