#pragma once

// The actor that holds the controller of a service with plain clients, as a director holds a training run's.

#include <troupe/messages/schemas/recovery.pb.h>
#include <troupe/runtime/actor.hpp>

#include <optional>

namespace troupe {

/// It fails when every copy of a piece is gone.
using service_controller = actor<
    // From a new shard. The shard gets pieces unless a client is of another job.
    takes<proto::Replace>>;

void offer_service_controllers(node& head);

/// For a shard. It starts the controller, unless another shard has.
[[nodiscard]] future<service_controller> find_service_controller(node& home, const proto::Service& service);

/// For a shard that has just started. If a service has had another on its rank, it takes that one's place.
[[nodiscard]] future<std::optional<service_controller>> take_lost_place(node& home,
                                                                        const proto::ActorAddress& shard);

}  // namespace troupe
