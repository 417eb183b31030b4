#pragma once

// Actors that live beside membership, and that start when a member first asks for one.

#include <troupe/runtime/membership/membership.hpp>
#include <troupe/runtime/messaging/addresses.hpp>

#include <string>

namespace troupe {

/// Asks for what the head has offered as `type`.
template <class Interface>
[[nodiscard]] future<Interface> find_on_head(node& home, const std::string& type,
                                             const std::string& arguments, const std::string& name) {
  node_core& core = node_core::of(home);
  return detail::future_access::transform(
      ask_agent(home, core.head(), type, arguments), [&core, name](const result<proto::ActorAddress>& found) {
        return handle_at<Interface>(core.handle(), from_proto(found.value()), name);
      });
}

}  // namespace troupe
