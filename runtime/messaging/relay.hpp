#pragma once

// CAF actors with no mailbox. They pass on what they are sent at once, so that nothing can overtake it. After
// their node has gone they drop it.

#include <troupe/runtime/messaging/endpoint.hpp>

#include <functional>
#include <memory>

namespace troupe {

/// Gives each message to `forward`, with the loop lock.
[[nodiscard]] detail::any_actor make_relay(router& owner, caf::actor_id id,
                                           std::function<void(caf::mailbox_element&)> forward);

/// The handle of an actor on another node. Killing it, as CAF's network layer does, ends `target`.
[[nodiscard]] detail::any_actor make_remote_proxy(std::shared_ptr<endpoint> target, const caf::node_id& node);

/// The handle of an endpoint that has no CAF actor. For CAF's monitors and links it ends when the watchers of
/// `target` are told so.
[[nodiscard]] detail::any_actor make_stand_in(std::shared_ptr<endpoint> target);

/// An actor's outcome as CAF's exit reason, and back.
[[nodiscard]] caf::error to_exit_reason(const result<void>& outcome);
[[nodiscard]] result<void> from_exit_reason(const caf::error& reason);

/// Answers a request with an error. Does nothing for another kind of message.
void bounce(const detail::any_actor& sender, caf::message_id id, const error& failure);

}  // namespace troupe
