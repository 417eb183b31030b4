#pragma once

#include <troupe/messages/training.pb.h>
#include <troupe/runtime/actor.hpp>

namespace troupe {

/// Owns one range of a model's weights and their optimizer state, which it keeps on a device of its node. It
/// ends when any of its trainers does, and for the same cause.
using shard_actor = actor<
    // Once, from its own node, since the first trainer may die before it says anything.
    takes<proto::WatchTrainers>,
    // Once, from the first trainer.
    takes<proto::ConfigureShard>,
    // Once from each trainer, at any time. Answered when the shard is configured and all have attached.
    takes<proto::Attach, proto::Weights>,
    // From each trainer for each step, in order. Answered when the step has been applied. Its arrays may be
    // lent.
    takes<proto::Push, proto::Applied>,
    // From each trainer for each evaluation. Answered when all have come.
    takes<proto::Tally, proto::Tallied>>;

[[nodiscard]] shard_actor spawn_shard(node& home);

}  // namespace troupe
