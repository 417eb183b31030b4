#pragma once

#include <troupe/messages/schemas/status.pb.h>
#include <troupe/runtime/node.hpp>

#include <functional>
#include <memory>
#include <vector>

namespace troupe {

using status_source = std::function<void(proto::NodeStatus&)>;

/// While the result lives, `source` adds to each status of the node. It runs with the loop lock.
[[nodiscard]] std::shared_ptr<void> add_status_source(node& home, status_source source);

/// Collects what a node says of itself. It needs the loop lock.
class status_board {
public:
  explicit status_board(node_core& core) : core_{core} {}

  [[nodiscard]] std::shared_ptr<void> add(status_source source);

  /// The node counts as waiting in its barrier while the result lives.
  [[nodiscard]] std::shared_ptr<void> enter_barrier() {
    ++barriers_entered_;
    return in_barrier_;
  }

  [[nodiscard]] proto::NodeStatus describe() const;

private:
  node_core& core_;
  std::vector<std::weak_ptr<status_source>> sources_;
  std::int64_t barriers_entered_ = 0;
  std::shared_ptr<void> in_barrier_ = std::make_shared<int>();
};

}  // namespace troupe
