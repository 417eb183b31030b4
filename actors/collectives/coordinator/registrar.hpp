#pragma once

#include <troupe/messages/schemas/collectives.pb.h>
#include <troupe/runtime/actor.hpp>

namespace troupe {

/// One for each job, beside membership. It brings the members of a new group together.
using registrar_actor = actor<
    // Goes to the earliest group of those ranks and that name that lacks this position. Answered when all
    // have come, when one of them is gone, or at the first one's time limit.
    takes<proto::JoinGroup, proto::GroupFormed>,
    // From each member of a group whose coordinator was lost with an earlier head. Gives its next.
    takes<proto::GroupFormed, proto::ActorAddress>>;

void spawn_registrar(node& head);
[[nodiscard]] registrar_actor registrar_of(node& home);

}  // namespace troupe
