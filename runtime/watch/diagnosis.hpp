#pragma once

#include <troupe/messages/schemas/status.pb.h>

namespace troupe {

/// From what its nodes have said, fills in who waits for whom, the slowest rank, and the job's totals.
void diagnose(proto::JobStatus& job);

}  // namespace troupe
