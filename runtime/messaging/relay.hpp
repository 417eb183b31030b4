#pragma once

#include <troupe/runtime/messaging/endpoint.hpp>

#include <functional>
#include <memory>

namespace troupe {

using relay_function = std::function<void(std::uint64_t call, caf::message content)>;

/// A CAF actor with no mailbox. It hands what it is sent straight to `forward`, with the node's baton, for as
/// long as `lifetime` lasts. Handles to remote actors are relays, and so are the senders to which CAF returns
/// replies.
[[nodiscard]] detail::any_actor make_relay(caf::actor_system& system,
                                           const std::shared_ptr<environment>& home,
                                           std::weak_ptr<const void> lifetime, relay_function forward,
                                           std::shared_ptr<endpoint> target = nullptr);

/// A reply as CAF carries it, as a value.
[[nodiscard]] result<caf::message> read_reply(caf::message content);

}  // namespace troupe
