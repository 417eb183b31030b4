#pragma once

#include <troupe/messages/schemas/parameters.pb.h>
#include <troupe/messages/schemas/recovery.pb.h>
#include <troupe/runtime/actor.hpp>

#include <functional>

namespace troupe {

/// Holds pieces of the parameters and tables, with their optimizer state: some as their owner, and some as a
/// replica. The first shard of a plain service holds the election, and the trainers carry the votes.
///
/// A request of a generation that is over changes nothing, and fails with `errc::lost_peer`. One of a
/// generation that is still to come waits for it.
using shard_actor = actor<
    // From each parameter_client, first, in each later generation, and last. One whose node is lost is
    // detached unasked. A run's shard takes only clients that pull, and keeps no track of them.
    takes<proto::Attach, proto::Attached>, takes<proto::Detach>,
    // To the first shard. Answered when the client is elected, or the initialisation has ended.
    takes<proto::Elect, proto::Elected>,
    // From the elected client to every shard, which loads the values and does not serve them yet. A later one
    // replaces it. Its arrays may be lent.
    takes<proto::Stage>,
    // To the first shard, which ends the initialisation at a stroke, and then to the others. They take any
    // request of that service for one, in case the elected client is lost in between.
    takes<proto::Commit>,
    // To the first shard, or for a later generation to any. May be repeated.
    takes<proto::Describe, proto::Service>,
    // To every shard of a read-only service. Answered when it serves that checkpoint.
    takes<proto::Reload>,
    // To every owner, or in a service that commits steps to every shard. A trainer's are answered in order,
    // as round_table or step_table says, but a save only when its file is synced. May be repeated in a later
    // generation. Its arrays may be lent.
    takes<proto::Exchange, proto::Exchanged>,
    // From a relay to the owner of each piece whose weights it has pulled.
    takes<proto::Relayed>,
    // If the catalog needs votes, one after each whole push, and then the sum of all owners' answers.
    takes<proto::AskVote, proto::Vote>, takes<proto::Verdict>,
    // Fails unless the shard sees that file with those contents.
    takes<proto::Probe>,
    // To the first shard, from each trainer for each evaluation. Answered when all have come.
    takes<proto::Tally, proto::Tallied>,
    // From an owner to its followers, in order. Answered when the follower needs their lent arrays no more.
    takes<proto::Sums>, takes<proto::Copy>,
    // From the controller, in turn, each when all shards have answered the one before. The first is answered
    // when the shard writes to no trainer any more, and its followers have what it has sent. It may come
    // again at any point.
    takes<proto::Halt>, takes<proto::AskHoldings, proto::Holdings>, takes<proto::Resume>,
    // From the controller, between two AskHoldings. The shard then asks others for their copies.
    takes<proto::CatchUp>, takes<proto::AskCopy, proto::Copy>,
    // From the controller. The first is answered when the learners of this shard's pieces have their copies.
    takes<proto::AwaitCopies>, takes<proto::Vet>>;

[[nodiscard]] inline error generation_over() {
  return {errc::lost_peer, "the shards have been placed anew since"};
}

/// Throws unless a trainer who counts that many belongs to the service.
void check_trainers(const proto::Service& service, int trainers);

/// For a training run.
[[nodiscard]] shard_actor spawn_shard(node& home);

/// For plain clients. It calls `on_deserted` when every trainer has left and no client is attached.
[[nodiscard]] shard_actor spawn_service_shard(node& home, std::function<void()> on_deserted);

}  // namespace troupe
