#pragma once

// From the flags of `troupe train` to its workers' job. These throw if the input is at fault.

#include <troupe/cli/commands.hpp>
#include <troupe/cli/data/dataset.hpp>
#include <troupe/cli/train/train.pb.h>

namespace troupe::cli {

/// Those that can be checked before the data is loaded.
void check_flags(const train_flags& flags, const operator_registry& operators);

[[nodiscard]] dataset load_data(const std::string& folder);
[[nodiscard]] proto::TrainJob plan_job(const train_flags& flags, const dataset& data,
                                       const operator_registry& operators);

/// For a host that joins. They throw if it was given other flags, or has other data, than the job.
[[nodiscard]] train_flags adopt_flags(train_flags flags, const proto::TrainJob& job);
[[nodiscard]] dataset load_same_data(const train_flags& flags, const proto::TrainJob& job);

/// Adds what follows from the processes of all the hosts that the job starts on.
void complete_plan(proto::TrainJob& job, const train_flags& flags, int ranks, int trainers);

}  // namespace troupe::cli
