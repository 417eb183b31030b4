#pragma once

// What the members of a run agree on before it starts.

#include <troupe/actors/checkpoints/manifest.hpp>
#include <troupe/actors/training/schedule.hpp>
#include <troupe/actors/training/training.hpp>
#include <troupe/kernels/operator_registry.hpp>
#include <troupe/messages/training.pb.h>

#include <string>
#include <vector>

namespace troupe {

/// Throws if an option is out of range, or the optimizer does not take its settings.
[[nodiscard]] proto::TrainingPlan make_plan(const std::vector<parameter>& parameters,
                                            const training_options& options,
                                            const operator_registry& operators);

/// What a checkpoint must have in common with the plan, apart from the catalog. The epochs are not among
/// that: if they matter, they are in an optimizer's schedule.
[[nodiscard]] run_settings settings_of(const proto::TrainingPlan& plan);

/// Who does what in a run.
struct cast_list {
  struct shard {
    int rank;
    proto::ActorAddress actor;
  };

  /// Reads each rank's serialized Participant. Throws if there is no trainer, or two differ in their plans.
  explicit cast_list(const std::vector<std::string>& participants);

  [[nodiscard]] bool has_shard_on(int rank) const;

  std::vector<int> trainer_ranks;
  std::vector<proto::ActorAddress> trainers;
  std::vector<shard> shards;  ///< At least one. Without tables, no more than there are blocks.
};

}  // namespace troupe
