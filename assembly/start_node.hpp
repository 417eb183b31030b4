#pragma once

// The one place that knows both the runtime and the actors that a job's head needs.

#include <troupe/runtime/loop/environment.hpp>
#include <troupe/runtime/settings/job_settings.hpp>

namespace troupe {

/// Joins a job. A launcher returns as soon as it listens, and a member when it is linked to all the others.
[[nodiscard]] node start_node(std::shared_ptr<environment> loop, job_settings job,
                              const node_options& options = {});

/// If set, what `node::join` does on this thread. The simulator sets it.
[[nodiscard]] std::function<node(const node_options&)>& join_override();

}  // namespace troupe
