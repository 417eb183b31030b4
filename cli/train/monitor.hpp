#pragma once

#include <troupe/cli/train/train.pb.h>
#include <troupe/runtime/directory.hpp>

#include <functional>

namespace troupe::cli {

/// Lives on the head of `troupe train`, in its launcher.
using monitor_actor = actor<
    // From each worker, and the launcher of each host that joins, first.
    takes<proto::GetTrainJob, proto::TrainJob>,
    // Once, from the head, when the plan is complete.
    takes<proto::TrainJob>,
    // From the trainers as they go, and from any worker that fails.
    takes<proto::TrainReport>,
    // From the launcher of a host that has joined. Answered when the head has told the outcome.
    takes<proto::AwaitOutcome, proto::TrainReport>, takes<proto::TellOutcome>>;

inline constexpr const char* monitor_name = "troupe/train";

/// Also gives it its name.
monitor_actor spawn_monitor(node& head, const proto::TrainJob& job,
                            std::function<void(message<proto::TrainReport>)> on_report);

}  // namespace troupe::cli
