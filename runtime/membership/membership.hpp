#pragma once

#include <troupe/messages/membership.pb.h>
#include <troupe/runtime/actor.hpp>

namespace troupe {

/// One for each job, on its head node. It alone drops a member.
using membership_actor = actor<
    // Once for each process. Answered when the job has formed.
    takes<proto::Join, proto::Roster>,
    // From a member that is leaving, or anyone who saw a link end. May be repeated.
    takes<proto::Departure>,
    // Once from every member for each use of a key. Answered when all have come, or one never will.
    takes<proto::Gather, proto::Gathered>,
    // May be repeated under one claim.
    takes<proto::Publish>,
    // Answered when the entry differs from the stale one.
    takes<proto::Lookup, proto::Publish>,
    // May be repeated.
    takes<proto::Recovered>, takes<proto::ListDepartures, proto::Departures>>;

/// One on each node.
using agent_actor = actor<
    // From membership, once for each member that it has dropped.
    takes<proto::Departure>,
    // Answered when the type has been offered here. Each request starts an actor.
    takes<proto::Spawn, proto::ActorAddress>>;

/// Both have the numbers that the router reserves for them.
void spawn_membership(node& head, int size);
void spawn_agent(node& home);

[[nodiscard]] membership_actor membership_of(node& home);

}  // namespace troupe
