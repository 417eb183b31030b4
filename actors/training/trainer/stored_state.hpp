#pragma once

// The arrays of a proto::LoopState, which a checkpoint keeps too: the user's bytes, the last step's outcome,
// and the position of each slice's stream.

#include <troupe/messages/array.hpp>
#include <troupe/messages/schemas/parameters.pb.h>
#include <troupe/messages/text/fail.hpp>

#include <map>

namespace troupe {

/// By slice. One that is missing is empty.
using stream_positions = std::map<int, std::string>;

[[nodiscard]] inline std::vector<array> store_state(array user, const proto::Outcome& outcome,
                                                    const stream_positions& positions) {
  std::vector<array> stored{std::move(user), std::vector<double>{outcome.loss(), outcome.weight(),
                                                                 outcome.has_norm() ? outcome.norm() : -1,
                                                                 outcome.skipped() ? 1.0 : 0.0}};
  for (const auto& [slice, bytes] : positions) {
    stored.resize(2 + slice, array::copy_of(std::string{}));
    stored.push_back(array::copy_of(bytes));
  }
  return stored;
}

/// These two also take no arrays, which is the state before the first step.
[[nodiscard]] inline proto::Outcome restore_outcome(std::span<const array> stored) {
  proto::Outcome outcome;
  if (stored.empty()) {
    return outcome;
  }
  const std::span numbers = stored[1].values<double>();
  if (numbers.size() != 4) {
    refuse("the checkpoint was not made by a training run");
  }
  outcome.set_loss(numbers[0]);
  outcome.set_weight(numbers[1]);
  if (numbers[2] != -1) {
    outcome.set_norm(numbers[2]);
  }
  outcome.set_skipped(numbers[3] != 0);
  return outcome;
}

[[nodiscard]] inline stream_positions restore_positions(std::span<const array> stored) {
  stream_positions positions;
  for (int slice = 0; slice + 2 < std::ssize(stored); ++slice) {
    const std::span bytes = stored[slice + 2].values<char>();
    positions.try_emplace(slice, bytes.begin(), bytes.end());
  }
  return positions;
}

inline void move_positions(stream_positions& positions,
                           const google::protobuf::Map<int, std::string>& moved) {
  for (const auto& [slice, bytes] : moved) {
    positions[slice] = bytes;
  }
}

}  // namespace troupe
