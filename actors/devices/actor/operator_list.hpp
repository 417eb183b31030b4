#pragma once

// The operators of a message to a device. Copying a descriptor takes longer than queueing a small update, so
// those that differ only in their variables travel once.

#include <troupe/kernels/programs/workspace.hpp>
#include <troupe/messages/schemas/device.pb.h>

#include <span>

namespace troupe {

void add_operators(proto::DeviceWork& work, std::span<const operator_descriptor* const> operators);

/// Takes them out of `work`, and runs them in order until one throws.
void run_operators(workspace& variables, proto::DeviceWork& work);

}  // namespace troupe
