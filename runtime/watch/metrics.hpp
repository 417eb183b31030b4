#pragma once

#include <troupe/runtime/node/node_core.hpp>
#include <troupe/runtime/watch/http_endpoint.hpp>

namespace troupe {

/// Serves the job's status to Prometheus at the address of its setting `metrics`, while the result lives.
[[nodiscard]] std::unique_ptr<http_endpoint> serve_metrics(node_core& head);

}  // namespace troupe
