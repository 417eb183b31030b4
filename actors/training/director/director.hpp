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
    // Under a later head, after the enrolment and all that the member says again.
    takes<proto::CaughtUp>,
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

/// That of the job's run of that number, on the head of the moment.
[[nodiscard]] future<director_actor> find_director(node& home, int run);

/// Meetings come in the order of these numbers. After step 0 there may be a second, for trainers that lack
/// the first one's state.
[[nodiscard]] constexpr std::int64_t meeting_number(std::int64_t steps, bool lacks_state = false) {
  return (2 * steps) + (lacks_state ? 1 : 0);
}

/// Has every run of this head write a checkpoint and end, as if all their members were leaving.
void suspend_runs(node& head);

/// What the user is told at the first Ctrl-C.
inline constexpr std::string_view saving_at_interrupt =
    "saving a checkpoint before the end; Ctrl-C again ends at once";

}  // namespace troupe
