#include <troupe/runtime/links/link_table.hpp>
#include <troupe/runtime/messaging/router.hpp>
#include <troupe/runtime/node/node_core.hpp>
#include <troupe/runtime/watch/node_status.hpp>

#include <algorithm>
#include <vector>

namespace troupe {

std::shared_ptr<void> add_status_source(node& home, status_source source) {
  return node_access(home)->status().add(std::move(source));
}

std::shared_ptr<void> status_board::add(status_source source) {
  std::erase_if(sources_, [](const auto& other) { return other.expired(); });
  auto kept = std::make_shared<status_source>(std::move(source));
  sources_.push_back(kept);
  return kept;
}

proto::NodeStatus status_board::describe() const {
  proto::NodeStatus status;
  *status.mutable_member() = core_.job().self();
  status.set_refused_connections(core_.links().refused_connections());
  for (const auto& [name, carried] : core_.links().traffic()) {
    proto::NodeStatus::Lane& entry = *status.add_lanes();
    entry.set_name(std::string{name});
    entry.set_links(
        static_cast<int>(std::ranges::count_if(core_.links().member_links(), [&](const auto& open) {
          return open.second->peer().rank() >= 0 && open.second->pipe().name() == entry.name();
        })));
    entry.set_sent_bytes(carried.sent_bytes);
    entry.set_received_bytes(carried.received_bytes);
    entry.set_sent_messages(carried.sent_messages);
  }
  for (const auto& [rank, activity] : core_.messaging().awaited_ranks()) {
    proto::NodeStatus::Call& call = *status.add_calls();
    call.set_rank(rank);
    call.set_activity(activity);
  }
  proto::NodeStatus::Meeting& barrier = *status.add_meetings();
  barrier.set_key("barrier");
  barrier.set_reached(barriers_entered_);
  barrier.set_needed(barriers_entered_);
  barrier.set_activity(in_barrier_.use_count() > 1 ? "the node's barrier" : "");

  core_.links().parcels().for_each_box([&](const parcel_box& box) { box.describe(status); });
  for (const auto& source : sources_) {
    if (const auto alive = source.lock()) {
      (*alive)(status);
    }
  }
  return status;
}

}  // namespace troupe
