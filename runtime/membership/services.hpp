#pragma once

// How Troupe's own actors find each other by node id, with no name to look up. That works before the job has
// formed, and between jobs.

#include <troupe/runtime/actor.hpp>
#include <troupe/runtime/membership/responder.hpp>

#include <functional>
#include <string>

namespace troupe {
namespace detail {

void start_service(node& home, const actor_recipe& recipe);
[[nodiscard]] proto::ActorAddress service_address(std::uint64_t node, std::string_view name);

}  // namespace detail

/// Starts this node's one actor with the name of `State`. It ends after those that `spawn` has started.
template <class State, class... Arguments>
void start_service(node& home, Arguments&&... arguments) {
  detail::start_service(home, detail::recipe_for<State>(std::forward<Arguments>(arguments)...));
}

template <class Interface>
[[nodiscard]] Interface service_on(node& home, std::uint64_t node, std::string_view name) {
  return handle_at<Interface>(home, detail::service_address(node, name));
}

/// `provide` runs inside this node's agent for each `ask_for`, and starts or finds an actor.
void offer_actor(node& home, const std::string& name,
                 std::function<proto::ActorAddress(node& home, const std::string& arguments)> provide);
void withdraw_offer(node& home, const std::string& name);

/// Waits until that node offers `name`.
[[nodiscard]] future<proto::ActorAddress> ask_for(node& home, std::uint64_t node, const std::string& name,
                                                  const std::string& arguments = {});

/// The id of the node that listens at `address`, once there is a link to it. It may be of another job, and is
/// tried for a while if it does not listen yet.
[[nodiscard]] future<std::uint64_t> reach(node& home, const std::string& address);

/// Calls `on_gone` inside the actor when that node has left the job, or is lost. On the head, the job's log
/// has that by then.
void watch_node(actor_context& self, std::uint64_t node, const std::function<void(const error&)>& on_gone);

/// Takes over the call that is being handled, for logic that knows no actor.
template <class Reply>
[[nodiscard]] responder<Reply> respond_later(actor_context& self) {
  return [call = deferred<Reply>{self}](result<Reply> outcome) {
    if (outcome) {
      call.reply({std::move(outcome).value()});
    } else {
      call.fail(outcome.failure());
    }
  };
}

}  // namespace troupe
