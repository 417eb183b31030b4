#pragma once

#include <troupe/messages/schemas/membership.pb.h>
#include <troupe/messages/schemas/status.pb.h>
#include <troupe/runtime/actor.hpp>
#include <troupe/runtime/membership/roster.hpp>
#include <troupe/runtime/membership/services.hpp>

namespace troupe {

/// One for each job, on its head node. It alone drops a member.
using membership_actor = actor<
    // Once for each process. Answered when the job has formed.
    takes<proto::Join, proto::Roster>,
    // Once from each launcher but that of a job on one host. Answered with ranks that nobody has had, when
    // all the hosts that the job starts on have asked.
    takes<proto::Reserve, proto::Reserved>,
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
    takes<proto::Spawn, proto::ActorAddress>,
    // From the observer.
    takes<proto::DescribeNode, proto::NodeStatus>,
    // From a sender whose calls to an actor here go unanswered. It follows those calls on the link.
    takes<proto::InspectBacklog, proto::BacklogState>>;

void spawn_membership(node& head);
void spawn_agent(node& home);

[[nodiscard]] membership_actor membership_of(node& home);
[[nodiscard]] agent_actor agent_on(node& home, std::uint64_t node);

}  // namespace troupe
