#pragma once

// Whether a head is still there, and how a new one makes itself found. Call these without the loop lock.

#include <troupe/runtime/node.hpp>

#include <string>

namespace troupe {

/// Whether that address's host says within `limit` that nothing listens there.
[[nodiscard]] bool has_ended_at(node& home, const std::string& address, duration limit);

/// A head that has followed another has got the role. It serves the metrics if it can. Under Kubernetes, the
/// pod that replaces rank 0 starts a head where all new pods look for one, so this one keeps telling that
/// address.
void take_office(node& head);

}  // namespace troupe
