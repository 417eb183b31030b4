#pragma once

// Plain CAF actors that use a counter.

#include <caf/event_based_actor.hpp>
#include <caf/typed_event_based_actor.hpp>
#include <tests/support/counter.hpp>

namespace troupe::test {

/// The reply that a plain actor gets to its request.
template <class Body>
future<message<Body>> request_plainly(node& home, const counter_actor& receiver,
                                      const message<Body>& request) {
  const promise<message<Body>> reply{home};
  home.actor_system().spawn([=](caf::event_based_actor* self) {
    self->request(receiver, caf::infinite, request)
        .then([=](const message<Body>& value) { reply.complete(value); },
              [=](const caf::error& failure) { reply.complete(from_caf(failure)); });
  });
  return reply.get_future();
}

enum class tie : std::uint8_t { monitor, link };

/// The text of each down or exit message that a plain actor gets for `watched`.
inline std::shared_ptr<std::vector<std::string>> watch_plainly(node& home, const counter_actor& watched,
                                                               tie how) {
  auto news = std::make_shared<std::vector<std::string>>();
  const auto note = [news](const caf::error& reason) {
    news->emplace_back(reason ? from_caf(reason).what() : "normal");
  };
  const promise<> watching{home};
  home.actor_system().spawn([=](caf::event_based_actor* self) -> caf::behavior {
    self->set_down_handler([=](const caf::down_msg& down) { note(down.reason); });
    self->set_exit_handler([=](const caf::exit_msg& exit) { note(exit.reason); });
    how == tie::monitor ? self->monitor(watched) : self->link_to(watched);
    watching.complete();
    return {[keep = caf::actor{self}](caf::ok_atom) {}};
  });
  watching.get_future().get();
  return news;
}

}  // namespace troupe::test
