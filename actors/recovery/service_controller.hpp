#pragma once

// The actor that holds the controller of a service with plain clients, as a director holds a training run's.

#include <troupe/messages/schemas/recovery.pb.h>
#include <troupe/runtime/actor.hpp>

#include <optional>

namespace troupe {

/// It fails when every copy of a piece is gone.
using service_controller = actor<
    // From a new shard. The shard gets pieces unless a client is of another job.
    takes<proto::Replace, proto::Service>>;

void offer_service_controllers(node& head);

/// For a shard. It starts the controller on each head, unless another shard has, and fails when that does.
[[nodiscard]] future<void> follow_controller(actor_context& self, const proto::Service& service,
                                             const proto::ActorAddress& shard);

/// For a shard that has just started. If a service has had another on its rank, it takes that one's place.
[[nodiscard]] future<std::optional<proto::Service>> take_lost_place(node& home,
                                                                    const proto::ActorAddress& shard);

}  // namespace troupe
