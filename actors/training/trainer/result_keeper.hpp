#pragma once

// A process that joins a program's second run has to get past the first, and its code may read that one's
// weights and state. So the trainers of a job that can have newcomers keep the result of each run.

#include <troupe/actors/training/trainer/enrolment.hpp>

namespace troupe {

/// A node keeps this many results. With one more it drops them all, since a newcomer needs every one.
inline constexpr int max_kept_results = 8;

/// Starts an actor that hands out `last`, and tells the director of it. `last` is an assignment to restart
/// at the end of the run, whose last arrays are the weights.
void keep_result(node& home, enrolment& part, message<proto::Assignment> last);

/// What any node has given to `keep_result`. Fails with `errc::cancelled` if none has it.
[[nodiscard]] future<message<proto::Assignment>> fetch_result(actor_context& self, enrolment& part);

}  // namespace troupe
