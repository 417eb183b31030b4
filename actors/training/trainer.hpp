#pragma once

#include <troupe/actors/checkpoints/options.hpp>
#include <troupe/messages/training.pb.h>
#include <troupe/runtime/actor.hpp>

#include <string>

namespace troupe {

/// One for each training loop. It finds the run's shards, takes the loop's pushes to them, and keeps the
/// loop's copy of the weights. The first one initialises the shards, and writes the checkpoints. Any error
/// ends it, and through the shards every other trainer, with that cause.
using trainer_actor = actor<
    // Once, first. Answered when every member has come and the weights are the first trainer's.
    takes<proto::StartTraining, proto::TrainingStarted>,
    // One for each step, with whole gradients. Answered when the weights are those after the step, and for
    // the last one when its checkpoint is written.
    takes<proto::TakeStep, proto::StepTaken>,
    // Between steps.
    takes<proto::ReadRows, proto::RowsRead>,
    // Between the same two steps on every trainer.
    takes<proto::Tally, proto::Tallied>,
    // Last.
    takes<proto::EndTraining>>;

struct trainer_setup {
  proto::TrainingPlan plan;
  std::string device;
  checkpoint_options checkpoints;
  array
      weights;  ///< Holds the initial values. The trainer and the shards write it while a call is unanswered.
};

[[nodiscard]] trainer_actor spawn_trainer(node& home, trainer_setup setup);

}  // namespace troupe
