#pragma once

#include <troupe/messages/schemas/parameters.pb.h>
#include <troupe/messages/schemas/recovery.pb.h>
#include <troupe/runtime/actor.hpp>

#include <functional>

namespace troupe {

/// Owns a range of the parameters and a share of each table's rows, with their optimizer state. Only
/// snapshots pass between shards: the first holds the election, and the trainers carry the votes.
///
/// A request of a generation that is over changes nothing, and fails with `errc::lost_peer`.
using shard_actor = actor<
    // From each parameter_client, first and last. One whose node is lost is detached unasked.
    takes<proto::Attach, proto::Attached>, takes<proto::Detach>,
    // To the first shard. Answered when the client is elected, or the initialisation has ended.
    takes<proto::Elect, proto::Elected>,
    // From the elected client to every shard, which loads the values and does not serve them yet. A later one
    // replaces it. Its arrays may be lent.
    takes<proto::Stage>,
    // To the first shard, which ends the initialisation at a stroke, and then to the others. They also take
    // an Exchange or a Save for one, in case the elected client is lost in between.
    takes<proto::Commit>,
    // To the first shard, or with a stale id to any. May be repeated.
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
    takes<proto::Tally, proto::Tallied>,
    // From a director that has to find a moment for a snapshot. No update starts before a Capture or a
    // release.
    takes<proto::Hold, proto::Held>,
    // To every shard, once the snapshot before it is committed. Answered when the backup has a whole copy.
    takes<proto::Capture, proto::Captured>,
    // From the shard whose backup this is.
    takes<proto::KeepCopy>,
    // From the director to every member, when all Captures have been answered. Earlier snapshots are dropped.
    takes<proto::CommitSnapshot>,
    // From the director to every member, to end a generation. Answered when the shard writes nothing more,
    // and holds no snapshot but that one.
    takes<proto::Halt>,
    // When all have halted, to the new generation's shards. They fetch from the holders, and then answer.
    takes<proto::Rebuild>, takes<proto::Fetch, proto::Image>>;

[[nodiscard]] inline error generation_over() {
  return {errc::lost_peer, "the shards have been built anew since"};
}

/// Throws unless a trainer who counts that many belongs to the service.
void check_trainers(const proto::Service& service, int trainers);

/// The shard calls `on_deserted` when every trainer has left and no client is attached.
[[nodiscard]] shard_actor spawn_shard(node& home, std::function<void()> on_deserted = [] {});

}  // namespace troupe
