#pragma once

// What each node remembers of its training runs, for a new head.

#include <troupe/messages/schemas/training.pb.h>
#include <troupe/runtime/node.hpp>

#include <cstdint>
#include <map>
#include <optional>
#include <set>

namespace troupe {

/// This node's. It needs the loop lock.
[[nodiscard]] proto::RunParts& own_run_parts(node& home);

/// What the members have told this head of one run.
struct run_history {
  std::set<std::uint64_t> enrolled;  ///< They will enrol again.
  std::set<std::uint64_t> dismissed;
  std::optional<result<void>> end;  ///< That of one of those. A success if any has had one.
  proto::Keepers keepers;

  [[nodiscard]] static run_history of(node& head, int run);
};

}  // namespace troupe
