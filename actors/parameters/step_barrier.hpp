#pragma once

#include <troupe/messages/error.hpp>
#include <troupe/messages/message.hpp>
#include <troupe/messages/training.pb.h>

#include <cstdint>
#include <optional>
#include <vector>

namespace troupe {

/// What a shard does about one step. Every shard gets the same pushes, but for the arrays, and so decides the
/// same.
struct step_decision {
  std::optional<error> objection;  ///< If set, nothing may change.
  double loss = 0;
  double weight = 0;  ///< If 0, there is nothing to apply.
  double rate = 0;
  std::vector<array> gradients;               ///< In order of their slices.
  std::vector<std::int64_t> positions;        ///< The first slice of each.
  std::vector<std::optional<array>> targets;  ///< By trainer: its weights, if they can be written in place.
};

/// The prepare and decide phases of a synchronous step on one shard.
class step_barrier {
public:
  /// The shard holds `size` weights.
  step_barrier(int trainers, std::int64_t size) : size_{size}, pushes_(trainers) {}

  /// Takes one trainer's push, and gives the decision when it was the last. A push that is refused changes
  /// nothing.
  result<std::optional<step_decision>> add(message<proto::Push> push);

private:
  [[nodiscard]] result<void> check(const message<proto::Push>& push) const;
  [[nodiscard]] step_decision decide();

  std::int64_t size_;
  std::int64_t step_ = 0;
  std::vector<std::optional<message<proto::Push>>> pushes_;
  std::size_t arrived_ = 0;
};

}  // namespace troupe
