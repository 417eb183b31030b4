#pragma once

#include <troupe/messages/schemas/parameters.pb.h>
#include <troupe/messages/schemas/training.pb.h>
#include <troupe/runtime/actor.hpp>

namespace troupe {

/// One for each training run, beside membership. It knows the run's members, shares the slices among them,
/// and holds the controller of their shards and the folder of checkpoints. No step passes through it.
using director_actor = actor<
    // From each member, first. Answered when its part has ended, with the cause unless the run is finished.
    takes<proto::Enrol>,
    // From a newcomer whose loop has asked for its first step.
    takes<proto::Ready>,
    // From each trainer after a step that ends in a meeting. Answered when the run goes on, or is finished,
    // with the first trainer's state if it lacks that.
    takes<proto::Meet, proto::LoopState>,
    // From a watched trainer before each slice, and from the first when an assignment asks for it.
    takes<proto::AtSlice>, takes<proto::FirstStepApplied>,
    // From each trainer that has slices, up to twice a second.
    takes<proto::Pace>,
    // From a trainer that keeps the run's result, before its last meeting, and from one that has missed the
    // run.
    takes<proto::Keepers>, takes<proto::AskKeepers, proto::Keepers>,
    // From a member that has to go. May be repeated.
    takes<proto::Leave>,
    // From a trainer, last. With a cause it ends the run for all.
    takes<proto::EndTraining>>;

/// Lets the members of the job ask this head for directors.
void offer_directors(node& head);

/// The director of the next run that this node takes part in. Each member's n-th run is the same one.
[[nodiscard]] future<director_actor> find_next_director(node& home);

/// Has every run of this head write a checkpoint and end, as if all their members were leaving.
void suspend_runs(node& head);

/// What the user is told at the first Ctrl-C.
inline constexpr std::string_view saving_at_interrupt =
    "saving a checkpoint before the end; Ctrl-C again ends at once";

}  // namespace troupe
