#pragma once

// For programs that have plain CAF actors in `node.actor_system()`. docs/caf.md is the guide.

#include <troupe/runtime/actor.hpp>

#include <caf/actor_system.hpp>
#include <caf/actor_system_config.hpp>

#include <string>

namespace troupe {

/// Lets plain CAF messages between nodes hold a `T`, which needs CAF's `inspect`. Both nodes must have called
/// it, with one name. CAF's own types and troupe::message need no such call.
template <class T>
void add_message_type(node& home, std::string name) {
  const node_lock lock{home};
  const_cast<caf::actor_system_config&>(home.actor_system().config()).add_message_type<T>(std::move(name));
}

}  // namespace troupe
