#pragma once

#include <troupe/actors/collectives/coordinator/pending_group.hpp>
#include <troupe/messages/schemas/collectives.pb.h>
#include <troupe/runtime/actor.hpp>

namespace troupe {

/// One for each group, on the job's head. It tells the members of losses, finds out who holds up a call,
/// forms the next generation, and in a star has the hub. It ends when all members have left or been lost.
using coordinator_actor = actor<
    // From a member whose call has reached its deadline. Breaks the group, unless others are still moving.
    takes<proto::Stalled>,
    // From a member that cannot go on. May be repeated; the first cause goes to all.
    takes<proto::BreakGroup>,
    // From each member, last.
    takes<proto::LeaveGroup>,
    // Once from each member that wants to be in the next generation. Answered when the others have asked too,
    // left or been lost, or at the time limit without them.
    takes<proto::JoinGroup, proto::GroupFormed>>;

/// One for each member of a group.
using group_member_actor = actor<
    // Asks how many calls it has made on a queue.
    takes<proto::QueuePosition, proto::QueuePosition>,
    // At most once.
    takes<proto::BreakGroup>,
    // Once for each other member that leaves.
    takes<proto::LeaveGroup>>;

/// The job's rank for each rank of the group.
[[nodiscard]] std::vector<int> job_ranks_of(const proto::GroupFormed& formed);

/// Gives the group with that coordinator's address.
[[nodiscard]] proto::GroupFormed start_coordinator(node& head, proto::GroupFormed formed);

/// Starts the coordinator of those who have come to `called`, and answers them.
void found_group(node& head, pending_group& called, std::int64_t generation);

}  // namespace troupe
