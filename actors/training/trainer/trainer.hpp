#pragma once

#include <troupe/actors/checkpoints/options.hpp>
#include <troupe/actors/training/trainer/enrolment.hpp>
#include <troupe/actors/training/trainer/first_weights.hpp>
#include <troupe/actors/training/trainer/loop_presence.hpp>
#include <troupe/actors/training/trainer/weight_spans.hpp>
#include <troupe/messages/schemas/recovery.pb.h>

#include <memory>
#include <string>

namespace troupe {

/// One for each training loop. It takes the loop's pushes to the shards, and keeps the loop's copy of the
/// weights. It answers the director whatever the loop is doing, and passes its assignments on with the loop's
/// next call. An error that is not a loss ends the run for all, with that cause.
using trainer_actor = actor<
    // Once, first. Answered with an assignment: one to wait, or one whose step the weights are at.
    takes<proto::StartTraining, proto::StepTaken>,
    // Any number of early pushes or terms, perhaps a closing one, and then one with no stage, with whole
    // gradients. That is answered when the weights are those after the step, and its meeting is over. Each
    // but an early one is to be made again if the answer says so. Under an own optimizer the closing one is
    // answered with the sums, and the last only ends the step.
    takes<proto::TakeStep, proto::StepTaken>,
    // Between steps.
    takes<proto::ReadRows, proto::RowsRead>,
    // Any number at once, at any time but from a step's last push to its answer.
    takes<proto::PullWeights, proto::WeightsPulled>,
    // Between the same two steps on every trainer.
    takes<proto::Tally, proto::Tallied>,
    // From the shards, for the first weights.
    takes<proto::Fetch, proto::Fetched>,
    // From the director. A pause is followed by one of the next two, and only a halt by an assignment that is
    // not the trainer's first.
    takes<proto::Pause, proto::Paused>, takes<proto::Assignment>, takes<proto::CallMeeting>,
    takes<proto::AskState, proto::LoopState>, takes<proto::SavedCheckpoint>,
    takes<proto::AskPresence, proto::Presence>,
    // Last. Answered when the others need nothing more from this node.
    takes<proto::EndTraining>>;

struct trainer_setup {
  /// As in proto::Enrol.
  struct other_runs {
    bool is_late;
    std::vector<std::uint64_t> not_late;
  };

  proto::TrainingPlan plan;
  std::string device;      ///< The option `shard_device`.
  std::string own_device;  ///< What that means on this node.
  checkpoint_options checkpoints;
  warm_start start_from;
  /// The trainer and the shards write them while a call is unanswered. None, if the loop has its own or they
  /// are sharded.
  weight_spans weights;
  std::shared_ptr<first_weights> first;
  std::uint64_t first_checksum;
  std::shared_ptr<enrolment> part;  ///< The trainer starts it.
  other_runs others;
  std::shared_ptr<const loop_presence> presence;
};

[[nodiscard]] trainer_actor spawn_trainer(node& home, trainer_setup setup);

}  // namespace troupe
