#pragma once

#include <troupe/actors/checkpoints/options.hpp>
#include <troupe/actors/training/director/director.hpp>
#include <troupe/messages/schemas/recovery.pb.h>

#include <memory>
#include <string>

namespace troupe {

/// One for each training loop. It takes the loop's pushes to the shards, and keeps the loop's copy of the
/// weights. After a loss it asks the director where to go on. Any other error ends the run for all, with that
/// cause.
using trainer_actor = actor<
    // Once, first. Answered with an assignment, when the weights are those of its step.
    takes<proto::StartTraining, proto::StepTaken>,
    // One for each step, with whole gradients. Answered when the weights are those after the step, or those
    // of a new assignment; and at the end, when every trainer has them and the last checkpoint is written.
    takes<proto::TakeStep, proto::StepTaken>,
    // Between steps.
    takes<proto::ReadRows, proto::RowsRead>,
    // Between the same two steps on every trainer.
    takes<proto::Tally, proto::Tallied>,
    // From the shards, for the first weights, and from the director, for a snapshot soon.
    takes<proto::Fetch, proto::Image>, takes<proto::Hurry>,
    // Last. Answered when the others need nothing more from this node.
    takes<proto::EndTraining>>;

struct trainer_setup {
  proto::TrainingPlan plan;
  std::string device;      ///< The option `shard_device`.
  std::string own_device;  ///< What that means on this node.
  checkpoint_options checkpoints;
  /// Holds the initial values. The trainer and the shards write it while a call is unanswered.
  array weights;
  /// The trainer fills it in before it answers StartTraining.
  std::shared_ptr<director_actor> director;
};

[[nodiscard]] trainer_actor spawn_trainer(node& home, trainer_setup setup);

}  // namespace troupe
