#pragma once

#include <troupe/cli/train/train.pb.h>
#include <troupe/runtime/directory.hpp>

namespace troupe::cli {

/// Lives in the launcher of `troupe train`.
using monitor_actor = actor<
    // From each worker, first.
    takes<proto::GetTrainJob, proto::TrainJob>,
    // From the first trainer as it goes, and from any worker that fails.
    takes<proto::TrainReport>>;

inline constexpr const char* monitor_name = "troupe/train";

}  // namespace troupe::cli
