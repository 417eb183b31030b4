#pragma once

#include <troupe/messages/membership.pb.h>
#include <troupe/messages/status.pb.h>
#include <troupe/runtime/actor.hpp>
#include <troupe/runtime/membership/roster.hpp>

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
    takes<proto::DescribeNode, proto::NodeStatus>>;

/// These have the numbers that the router reserves for them.
void spawn_membership(node& head);
void spawn_agent(node& home);

/// Every head forms the job's groups, whatever program it runs. The collectives define this function.
void spawn_registrar(node& head);

/// And it directs the job's training runs and guards its parameter services, which define this one.
void offer_directors(node& head);

[[nodiscard]] membership_actor membership_of(node& home);
[[nodiscard]] agent_actor agent_on(node& home, std::uint64_t node);

/// Calls `on_gone` inside the actor when that node has left the job, or is lost.
void watch_node(actor_context& self, std::uint64_t node, const std::function<void(const error&)>& on_gone);

/// Starts or finds what a node has offered as `type`.
[[nodiscard]] future<proto::ActorAddress> ask_agent(node& home, std::uint64_t node, const std::string& type,
                                                    const std::string& arguments = {});

/// Takes over the call that is being handled, for logic that knows no actor.
template <class Reply>
[[nodiscard]] responder<Reply> respond_later(actor_context& self) {
  return [call = deferred<Reply>{self}](result<Reply> outcome) {
    if (outcome) {
      call.reply({std::move(outcome).value()});
    } else {
      call.fail(outcome.failure());
    }
  };
}

}  // namespace troupe
