#pragma once

// Actors of one class on several ranks, which are started and called together.

#include <troupe/runtime/supervision.hpp>

#include <vector>

namespace troupe {

/// Handles to the members of a group, in order. Each knows its place from `actor_context::place`.
template <class Interface>
using actor_group = std::vector<Interface>;

namespace detail {

/// If one member cannot be started, the others are stopped.
[[nodiscard]] future<std::vector<any_actor>> spawn_group(node& home, const std::vector<int>& ranks,
                                                         spawn_request request);

}  // namespace detail

/// Starts an actor on each of `ranks`, which must `offer` it. A rank that is listed twice gets two.
template <class State>
[[nodiscard]] future<actor_group<typename State::interface>> spawn_group_async(
    node& home, const std::vector<int>& ranks, message<typename State::arguments> given = {}) {
  return future_from([&] {
    offer<State>(home);
    return detail::spawn_group(home, ranks, detail::request_for<State>(std::move(given)))
        .then([](const std::vector<detail::any_actor>& started) {
          actor_group<typename State::interface> members;
          for (const detail::any_actor& member : started) {
            members.push_back(caf::actor_cast<typename State::interface>(member));
          }
          return members;
        });
  });
}

template <class State>
actor_group<typename State::interface> spawn_group(node& home, const std::vector<int>& ranks,
                                                   message<typename State::arguments> given = {}) {
  return detail::block_on([&] { return spawn_group_async<State>(home, ranks, std::move(given)); });
}

/// Sends each member its own request. It gives their replies in order, or the first error as soon as there is
/// one.
template <class Interface, class Request>
  requires accepts<Interface, Request>
[[nodiscard]] auto call_async(node& home, const actor_group<Interface>& members,
                              std::vector<message<Request>> requests) {
  return future_from([&] {
    if (requests.size() != members.size()) {
      throw error{errc::invalid_argument, "there are " + std::to_string(requests.size()) + " requests for " +
                                              std::to_string(members.size()) + " actors"};
    }
    std::vector<future<reply_of<Interface, Request>>> calls;
    for (const Interface& member : members) {
      calls.push_back(call_async(home, member, std::move(requests[calls.size()])));
    }
    return when_all(std::move(calls));
  });
}

/// The same with one request for all.
template <class Interface, class Request>
  requires accepts<Interface, Request>
[[nodiscard]] auto call_async(node& home, const actor_group<Interface>& members,
                              const message<Request>& request) {
  return call_async(home, members, std::vector(members.size(), request));
}

template <class Interface, class Requests>
auto call(node& home, const actor_group<Interface>& members, Requests requests) {
  return detail::block_on([&] { return call_async(home, members, std::move(requests)); });
}

template <class Interface, class Request>
  requires accepts<Interface, Request>
void send(node& home, const actor_group<Interface>& members, const message<Request>& request) {
  for (const Interface& member : members) {
    send(home, member, request);
  }
}

template <class Interface>
[[nodiscard]] future<void> stop_async(node& home, const actor_group<Interface>& members) {
  std::vector<future<void>> ends;
  for (const Interface& member : members) {
    ends.push_back(stop_async(home, member));
  }
  return when_all(std::move(ends));
}

template <class Interface>
void stop(node& home, const actor_group<Interface>& members) {
  detail::block_on([&] { return stop_async(home, members); });
}

}  // namespace troupe
