#pragma once

#include <troupe/actors/training/director/director.hpp>

namespace troupe {

/// Makes this node a member of the director's run, with a shard actor of its own, and is ready when its part
/// has ended. Until then a request to end the process makes it leave. `own` has a trainer's fields, if it
/// is one.
[[nodiscard]] future<void> enrol(node& home, const director_actor& director, const proto::Enrol& own);

}  // namespace troupe
