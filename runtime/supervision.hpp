#pragma once

// Starting actors on other nodes, and starting them again when they fail.
//
// Arguments that travel must be a message. So a state class that is used here has
//
//     using arguments = SomeProtobufMessage;
//     State(troupe::actor_context& self, troupe::message<arguments> given);

#include <troupe/runtime/directory.hpp>

#include <functional>
#include <string>
#include <vector>

namespace troupe {

struct supervision_options {
  /// Where the actor should run, best first. When none of these is in the job, it runs on the supervisor's
  /// node.
  std::vector<int> ranks;

  /// How often it is started again, after a failure or the loss of its node, before the supervisor gives up.
  int max_restarts = 3;
};

namespace detail {

using spawn_function = std::function<any_actor(node&, std::string_view arguments, std::vector<array> arrays,
                                               std::optional<actor_place> place)>;

struct spawn_request {
  std::string type;
  codec_list codecs;
  std::string arguments;
  std::vector<array> arrays;
  bool supervised = false;
  std::optional<actor_place> place;
};

void offer(node& home, const std::string& type, const std::type_info& state, spawn_function start);
[[nodiscard]] future<any_actor> spawn_on(node& home, int rank, const spawn_request& request,
                                         time_limit limit = time_limit::usual);

/// `parent` may be null.
void supervise(node& home, actor_context* parent, const std::string& name, spawn_request request,
               supervision_options options);

template <class State>
spawn_request request_for(message<typename State::arguments> given) {
  return {name_of<State>(),
          interface_parts<typename State::interface>::codecs(),
          to_bytes(given.body),
          std::move(given.arrays),
          false,
          std::nullopt};
}

}  // namespace detail

/// Lets other nodes spawn `State` on this one. A request that comes before this call waits for it.
template <class State>
void offer(node& home) {
  detail::offer(
      home, detail::name_of<State>(), typeid(State),
      [](node& host, std::string_view bytes, std::vector<array> arrays, std::optional<actor_place> place) {
        message<typename State::arguments> given{{}, std::move(arrays)};
        if (!given.body.ParseFromArray(bytes.data(), static_cast<int>(bytes.size()))) {
          throw error{errc::invalid_argument, "the arguments are not a " + given.body.GetTypeName()};
        }
        detail::actor_recipe recipe = detail::recipe_for<State>(std::move(given));
        recipe.place = std::move(place);
        return detail::spawn(host, recipe);
      });
}

/// Starts an actor on `rank`, which must `offer` it.
template <class State>
[[nodiscard]] future<typename State::interface> spawn_on_async(node& home, int rank,
                                                               message<typename State::arguments> given) {
  return future_from([&] {
    offer<State>(home);
    return detail::spawn_on(home, rank, detail::request_for<State>(std::move(given)))
        .then([](const detail::any_actor& started) {
          return caf::actor_cast<typename State::interface>(started);
        });
  });
}

template <class State>
typename State::interface spawn_on(node& home, int rank, message<typename State::arguments> given) {
  return detail::block_on([&] { return spawn_on_async<State>(home, rank, std::move(given)); });
}

/// Starts an actor under `name`, and starts it afresh from the same arguments when it fails or its node is
/// lost. The handle follows the restarts. When they run out, calls and `await_end` fail with the first cause.
/// On a thread it throws if the name is taken. The actor is stopped when this node goes.
template <class State>
typename State::interface supervise(node& home, const std::string& name,
                                    message<typename State::arguments> given,
                                    supervision_options options = {}) {
  offer<State>(home);
  detail::supervise(home, nullptr, name, detail::request_for<State>(std::move(given)), std::move(options));
  return find<typename State::interface>(home, name);
}

/// The same, as the child of an actor. When the restarts run out the parent fails with the first cause, and
/// when the parent ends the child is stopped.
template <class State>
typename State::interface supervise(actor_context& parent, const std::string& name,
                                    message<typename State::arguments> given,
                                    supervision_options options = {}) {
  offer<State>(parent);
  detail::supervise(parent, &parent, name, detail::request_for<State>(std::move(given)), std::move(options));
  return find<typename State::interface>(parent, name);
}

}  // namespace troupe
