#pragma once

// A step's outcome as a checkpoint keeps it, and back.

#include <troupe/messages/array.hpp>
#include <troupe/messages/schemas/parameters.pb.h>
#include <troupe/messages/text/fail.hpp>

namespace troupe {

[[nodiscard]] inline array store_outcome(const proto::Outcome& outcome) {
  return std::vector<double>{outcome.loss(), outcome.weight(), outcome.has_norm() ? outcome.norm() : -1,
                             outcome.skipped() ? 1.0 : 0.0};
}

[[nodiscard]] inline proto::Outcome restore_outcome(const array& stored) {
  const std::span numbers = stored.values<double>();
  if (numbers.size() != 4) {
    refuse("the checkpoint was not made by a training run");
  }
  proto::Outcome outcome;
  outcome.set_loss(numbers[0]);
  outcome.set_weight(numbers[1]);
  if (numbers[2] != -1) {
    outcome.set_norm(numbers[2]);
  }
  outcome.set_skipped(numbers[3] != 0);
  return outcome;
}

}  // namespace troupe
