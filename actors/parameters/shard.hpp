#pragma once

#include <troupe/messages/parameters.pb.h>
#include <troupe/runtime/actor.hpp>

#include <functional>

namespace troupe {

/// Owns a range of the parameters and a share of each table's rows, with their optimizer state. It talks to
/// no other shard: the first holds the election, and the trainers carry the votes.
using shard_actor = actor<
    // From each parameter_client, first and last. One whose node is lost is detached unasked.
    takes<proto::Attach, proto::Attached>, takes<proto::Detach>,
    // In their place in a training run, once, from its own node. The shard then ends when any of the trainers
    // does, and for the same cause.
    takes<proto::WatchTrainers>,
    // To the first shard. Answered when the client is elected, or the initialisation has ended.
    takes<proto::Elect, proto::Elected>,
    // From the elected client to every shard, which loads the values and does not serve them yet. A later one
    // replaces it. Its arrays may be lent.
    takes<proto::Stage>,
    // To the first shard, which ends the initialisation at a stroke, and then to the others. They also take
    // an Exchange or a Save for one, in case the elected client is lost in between.
    takes<proto::Commit>,
    // To the first shard. May be repeated.
    takes<proto::Describe, proto::Service>,
    // To every shard. A trainer's are answered in order, as round_table says. May be repeated. Its arrays may
    // be lent.
    takes<proto::Exchange, proto::Exchanged>,
    // If the catalog needs votes, one after each push, and then the sum of all shards' answers.
    takes<proto::AskVote, proto::Vote>, takes<proto::Verdict>,
    // Fails unless the shard sees that file with those contents.
    takes<proto::Probe>,
    // The shard takes a snapshot when it answers that push. Answered when the file is synced.
    takes<proto::Save, proto::Saved>,
    // To the first shard, from each trainer for each evaluation. Answered when all have come.
    takes<proto::Tally, proto::Tallied>>;

/// Throws unless a trainer who counts that many belongs to the service.
void check_trainers(const proto::Service& service, int trainers);

/// The shard calls `on_deserted` when every trainer has left and no client is attached.
[[nodiscard]] shard_actor spawn_shard(node& home, std::function<void()> on_deserted = [] {});

}  // namespace troupe
