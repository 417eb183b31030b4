#pragma once

// Whether a head is still there, and how a new one makes itself found. Call these without the loop lock.

#include <troupe/runtime/node.hpp>

#include <string>

namespace troupe {

enum class probe_result : std::uint8_t {
  answers,
  has_ended,  ///< The address's host says that nothing listens there.
  unknown,
};

[[nodiscard]] probe_result probe(node& home, const std::string& address, duration limit);

/// A head that has followed another has got the role. It serves the metrics if it can. Under Kubernetes, the
/// pod that replaces rank 0 starts a head where all new pods look for one, so this one keeps telling that
/// address.
void take_office(node& head);

}  // namespace troupe
