#pragma once

// A launcher's own node, and what it tells its processes.

#include <troupe/cli/commands.hpp>
#include <troupe/messages/schemas/membership.pb.h>
#include <troupe/runtime/node.hpp>

#include <string>
#include <vector>

namespace troupe::cli {

/// `given` is HOST:PORT, or the folder of checkpoints of a job that is running.
[[nodiscard]] std::string address_of_job(const std::string& given);

/// The job's head, or with --join a node that is linked to it. Throws `usage_error` if the flags are at
/// fault.
[[nodiscard]] node start_launcher_node(const launch_flags& flags, const std::string& command, int processes);

/// Returns when all the hosts that the job starts on have asked for theirs.
[[nodiscard]] proto::Reserved fetch_ranks(node& home, const launch_flags& flags, int processes, int trainers);

/// NAME=VALUE for what torchrun would set in the process that has `local_rank` among `processes`.
[[nodiscard]] std::vector<std::string> torchrun_variables(const proto::Reserved& ranks, int local_rank,
                                                          int processes);

}  // namespace troupe::cli
