#pragma once

// What the members of a run agree on before it starts.

#include <troupe/actors/checkpoints/format/manifest.hpp>
#include <troupe/actors/training/loop/schedule.hpp>
#include <troupe/actors/training/training.hpp>
#include <troupe/kernels/operator_registry.hpp>
#include <troupe/messages/schemas/training.pb.h>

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

/// Throws, showing a difference, unless two ranks' plans are the same.
void check_same(const proto::TrainingPlan& first, int first_rank, const proto::TrainingPlan& other,
                int other_rank);

}  // namespace troupe
