#pragma once

#include <troupe/messages/schemas/membership.pb.h>
#include <troupe/messages/schemas/status.pb.h>
#include <troupe/runtime/actor.hpp>
#include <troupe/runtime/membership/head_calls.hpp>
#include <troupe/runtime/membership/roster.hpp>
#include <troupe/runtime/membership/services.hpp>

namespace troupe {

/// One for each job, on its head node. It alone drops a member. While the job has a log, whatever follows
/// from a change waits until that is recorded.
using membership_actor = actor<
    // Once for each process, and from a launcher that is an heir. Answered when the job has formed, or under
    // a later head when all members have come back or are gone.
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
    takes<proto::Recovered>, takes<proto::ListDepartures, proto::Departures>,
    // From a run's director. Each is answered when the log says so.
    takes<proto::OpenLog>, takes<proto::CloseLog>, takes<proto::AwaitRecords>,
    // Ignored unless this is a new pod's head, which has yet to form the job of that name.
    takes<proto::JobHasMoved>>;

/// One on each node.
using agent_actor = actor<
    // From membership, once for each member that it has dropped.
    takes<proto::Departure>,
    // From membership, whenever the log moves.
    takes<proto::LogPlace>,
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

/// A call that the next head gets if this one leaves it unanswered.
template <class Request>
[[nodiscard]] auto call_membership(node& home, message<Request> request,
                                   time_limit limit = time_limit::usual) {
  return across_heads(home, [&own = *home.share(), request = std::move(request), limit] {
    return call_async(own, membership_of(own), request, limit);
  });
}

}  // namespace troupe
