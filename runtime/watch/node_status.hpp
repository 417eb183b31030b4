#pragma once

#include <troupe/messages/status.pb.h>
#include <troupe/runtime/node_core.hpp>

#include <functional>
#include <memory>

namespace troupe {

using status_source = std::function<void(proto::NodeStatus&)>;

/// While the result lives, `source` adds to each status of the node. It runs with the baton.
[[nodiscard]] std::shared_ptr<void> add_status_source(node& home, status_source source);

[[nodiscard]] proto::NodeStatus describe_node(node_core& home);

}  // namespace troupe
