#pragma once

// Actors that live beside membership, and that start when a member first asks for one.

#include <troupe/runtime/membership/membership.hpp>
#include <troupe/runtime/messaging/addresses.hpp>

#include <cstdint>
#include <functional>
#include <string>
#include <utility>

namespace troupe {

/// Asks for what the head has offered as `type`.
template <class Interface>
[[nodiscard]] future<Interface> find_on_head(node& home, const std::string& type,
                                             const std::string& arguments, const std::string& name) {
  node_core& core = node_core::of(home);
  message<proto::Spawn> request;
  request.body.set_type(type);
  request.body.set_arguments(arguments);
  return detail::future_access::transform(
      call_async(home, handle_at<agent_actor>(home, {core.head(), router::agent_number}, "agent"),
                 std::move(request)),
      [&core, name](const result<message<proto::ActorAddress>>& found) {
        return handle_at<Interface>(core.handle(), from_proto(found.value().body), name);
      });
}

/// Calls `on_gone` inside the actor when that node has left the job, or is lost.
inline void watch_node(actor_context& self, std::uint64_t node,
                       const std::function<void(const error&)>& on_gone) {
  ended(self, handle_at<agent_actor>(self, {node, router::agent_number}, "agent"))
      .then(self, [on_gone] { on_gone(node_core::gone()); }, on_gone);
}

}  // namespace troupe
