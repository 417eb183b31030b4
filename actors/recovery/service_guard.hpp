#pragma once

// A *guard* has the snapshots of a parameter service taken, and takes the service back when a shard is lost.
// It is to a service of plain clients what the director is to a training run.

#include <troupe/messages/schemas/parameters.pb.h>
#include <troupe/runtime/node.hpp>

namespace troupe {

void offer_guards(node& head);

/// For a shard. Throws if the service wants snapshots, and has a shard that is not in this node's job.
void check_can_guard(node& home, const proto::Service& service);

/// Both start the service's guard, unless another shard has. The second fails when the service is beyond
/// recovery.
[[nodiscard]] future<void> await_first_snapshot(node& home, const proto::Service& service);
[[nodiscard]] future<void> guard_ended(node& home, const proto::Service& service);

}  // namespace troupe
