#include <troupe/runtime/links/link_table.hpp>
#include <troupe/runtime/messaging/router.hpp>
#include <troupe/runtime/watch/node_status.hpp>

#include <algorithm>
#include <vector>

namespace troupe {
namespace {

using source_list = std::vector<std::weak_ptr<status_source>>;

}  // namespace

std::shared_ptr<void> add_status_source(node& home, status_source source) {
  const node_access core{home};
  auto& sources = core->service<source_list>();
  std::erase_if(sources, [](const auto& other) { return other.expired(); });
  auto kept = std::make_shared<status_source>(std::move(source));
  sources.push_back(kept);
  return kept;
}

proto::NodeStatus describe_node(node_core& home) {
  proto::NodeStatus status;
  *status.mutable_member() = home.self();
  status.set_refused_connections(home.links().refused_connections());
  for (const auto& [name, carried] : home.links().traffic()) {
    proto::NodeStatus::Lane& entry = *status.add_lanes();
    entry.set_name(std::string{name});
    entry.set_links(static_cast<int>(std::ranges::count_if(home.links().open_links(), [&](const auto& open) {
      return open.second->peer().rank() >= 0 && open.second->pipe().name() == entry.name();
    })));
    entry.set_sent_bytes(carried.sent_bytes);
    entry.set_received_bytes(carried.received_bytes);
    entry.set_sent_messages(carried.sent_messages);
  }
  for (const auto& [rank, activity] : home.messaging().awaited_ranks()) {
    proto::NodeStatus::Call& call = *status.add_calls();
    call.set_rank(rank);
    call.set_activity(activity);
  }
  proto::NodeStatus::Meeting& barrier = *status.add_meetings();
  barrier.set_key("barrier");
  barrier.set_reached(home.barriers.entered);
  barrier.set_needed(home.barriers.entered);
  barrier.set_activity(home.barriers.passed < home.barriers.entered ? "the node's barrier" : "");

  home.links().parcels().for_each_box([&](const parcel_box& box) { box.describe(status); });
  for (const auto& source : home.service<source_list>()) {
    if (const auto alive = source.lock()) {
      (*alive)(status);
    }
  }
  return status;
}

}  // namespace troupe
