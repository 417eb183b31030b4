#pragma once

// Why a step does not end, going by where each trainer's loop is.

#include <troupe/messages/error.hpp>
#include <troupe/messages/schemas/training.pb.h>
#include <troupe/runtime/time.hpp>

#include <optional>
#include <span>
#include <vector>

namespace troupe {

struct sighting {
  proto::Member who;
  int slices;
  proto::Presence loop;
};

/// Those for whom a trainer with slices has waited for `limit`, and who have been in their own code for that
/// much longer than the others' times explain. A step that is long for all has none.
[[nodiscard]] std::vector<sighting> find_hung(std::span<const sighting> trainers, duration limit);

/// Set if all have waited for `limit`, and some in this run, so that none is to blame.
[[nodiscard]] std::optional<error> find_deadlock(std::span<const sighting> trainers, duration limit);

}  // namespace troupe
