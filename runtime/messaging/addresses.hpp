#pragma once

// Handles inside messages, for Troupe's own actors. Users pass names instead.

#include <troupe/runtime/messaging/router.hpp>
#include <troupe/runtime/node_core.hpp>

namespace troupe {

template <class Handle>
[[nodiscard]] proto::ActorAddress address_of(node& home, const Handle& handle) {
  return to_proto(node_access(home)->messaging().endpoint_of(detail::erase(handle))->address());
}

/// `name` is what errors call the actor.
template <class Interface>
[[nodiscard]] Interface handle_at(node& home, actor_address address, const std::string& name) {
  const node_access core{home};
  core->messaging().codecs().learn(detail::interface_parts<Interface>::codecs());
  return caf::actor_cast<Interface>(core->messaging().resolve(address, name));
}

}  // namespace troupe
