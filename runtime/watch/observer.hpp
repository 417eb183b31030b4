#pragma once

#include <troupe/messages/schemas/status.pb.h>
#include <troupe/runtime/actor.hpp>

namespace troupe {

/// One for each job, beside membership. It asks the nodes only when it is asked itself.
using observer_actor = actor<
    // Answered when all nodes have, or after a second. Requests that overlap get the same answer.
    takes<proto::DescribeJob, proto::JobStatus>,
    // From each node of a job that is traced, in turns. A part is answered when it is in the file.
    takes<proto::ReadClock, proto::ClockReading>, takes<proto::TimelinePart>>;

/// Throws if the job's timeline cannot be written.
void spawn_observer(node& head);

[[nodiscard]] observer_actor observer_on(node& home, std::uint64_t head);

}  // namespace troupe
