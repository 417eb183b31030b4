#pragma once

// Spawning actors, and calling them. docs/actors.md is the guide.

#include <troupe/messages/actor_address.pb.h>
#include <troupe/runtime/actor_context.hpp>
#include <troupe/runtime/future.hpp>
#include <troupe/runtime/interface.hpp>
#include <troupe/runtime/node.hpp>

#include <caf/actor_cast.hpp>

#include <functional>
#include <memory>
#include <string>
#include <utility>

namespace troupe {

/// How long a call may go unanswered, unless `future::within` says otherwise.
enum class time_limit : std::uint8_t {
  usual,  ///< `node_options::timeout`.
  none,   ///< For a call that waits for an event. It still fails when its actor ends.
};
inline constexpr time_limit no_time_limit = time_limit::none;

namespace detail {

using any_actor = caf::strong_actor_ptr;

struct actor_parts {
  std::shared_ptr<void> state;
  caf::behavior behavior;
  /// Runs before the actor ends: on its own thread and without the loop lock, unless its node has lost that
  /// thread.
  std::function<void()> last_words = [] {};
};

struct actor_recipe {
  std::string name;
  codec_list codecs;
  std::function<actor_parts(actor_context&)> make;
  bool own_thread = false;
  std::optional<actor_place> place;
  idle_thread between_messages = idle_thread::sleeps;
};

/// A call that its actor has yet to answer. Dropping the last copy unanswered fails the call.
class open_call {
public:
  open_call() = default;
  explicit open_call(actor_context& self);

  /// Once the actor has ended, its outcome is the answer.
  void answer(caf::message content) const;

private:
  struct state;
  std::shared_ptr<state> state_;
};

[[nodiscard]] std::string readable_name(const std::type_info& type);
[[nodiscard]] any_actor spawn(node& home, const actor_recipe& recipe);
[[nodiscard]] future<caf::message> call(node& home, const any_actor& receiver, caf::message content,
                                        const call_type& type, time_limit limit);
[[nodiscard]] any_actor own_handle(actor_context& self, const codec_list& codecs);
[[nodiscard]] proto::ActorAddress address_of(node& home, const any_actor& handle, const codec_list& codecs);
[[nodiscard]] any_actor handle_at(node& home, const proto::ActorAddress& address, const codec_list& codecs);
[[nodiscard]] future<void> await_end(node& home, const any_actor& watched);
[[nodiscard]] future<void> stop(node& home, const any_actor& stopped);

template <class Interface>
any_actor erase(const Interface& handle) {
  return caf::actor_cast<any_actor>(handle);
}

template <class State>
std::string name_of() {
  if constexpr (requires { std::string{State::name}; }) {
    return std::string{State::name};
  } else {
    return readable_name(typeid(State));
  }
}

template <class State, class... Arguments>
actor_parts make_parts(actor_context& self, Arguments&&... arguments) {
  auto state = std::make_shared<State>(self, std::forward<Arguments>(arguments)...);
  typename State::interface::behavior_type behavior = state->make_behavior();
  return {std::move(state), std::move(behavior.unbox())};
}

/// The recipe refers to `arguments`, so use it at once.
template <class State, class... Arguments>
actor_recipe recipe_for(Arguments&&... arguments) {
  constexpr bool own_thread = requires { requires State::own_thread; };
  return {name_of<State>(), interface_parts<typename State::interface>::codecs(),
          [&](actor_context& self) { return make_parts<State>(self, std::forward<Arguments>(arguments)...); },
          own_thread, std::nullopt};
}

template <class Reply>
Reply unpack(caf::message&& content) {
  if constexpr (!std::is_void_v<Reply>) {
    if (!content.match_elements<Reply>()) {
      throw error{errc::invalid_argument,
                  "the actor's reply is not of the type that the handle's interface promises"};
    }
    return std::move(content.get_mutable_as<Reply>(0));
  }
}

template <class Interface, class Request>
future<caf::message> start_call(node& home, const Interface& receiver, message<Request> request,
                                time_limit limit) {
  using reply = typename interface_parts<Interface>::template reply_body<Request>;
  call_type type{&codec_of<Request>(), nullptr};
  if constexpr (!std::is_void_v<reply>) {
    type.reply = &codec_of<reply>();
  }
  return call(home, erase(receiver), caf::make_message(std::move(request)), type, limit);
}

}  // namespace detail

/// Starts an actor on this node. `State` holds all its data, and has
///
///     using interface = troupe::actor<...>;
///     State(troupe::actor_context& self, arguments...);
///     interface::behavior_type make_behavior();
///
/// The constructor runs before `spawn` returns, and its exception is `spawn`'s. The actor lives until it
/// quits, fails or is stopped, or its node leaves the job.
///
/// With `static constexpr bool own_thread = true`, its handlers run on a thread of its own, and may block.
template <class State, class... Arguments>
typename State::interface spawn(node& home, Arguments&&... arguments) {
  return caf::actor_cast<typename State::interface>(
      detail::spawn(home, detail::recipe_for<State>(std::forward<Arguments>(arguments)...)));
}

/// Sends `request`, whose arrays are frozen from now on. Calls from one node to one actor arrive in order,
/// and at most once. If the actor has ended or its node is lost, the future fails at once.
///
/// A sender with too much unanswered on one handle (see `node_options::backlog_calls`) is slowed down: a
/// thread blocks here, and an actor gets no further message until there is room.
template <class Interface, class Request>
  requires accepts<Interface, Request>
[[nodiscard]] future<reply_of<Interface, Request>> call_async(node& home, const Interface& receiver,
                                                              message<Request> request,
                                                              time_limit limit = time_limit::usual) {
  return future_from([&] {
    return detail::start_call(home, receiver, std::move(request), limit)
        .then(detail::unpack<reply_of<Interface, Request>>);
  });
}

template <class Interface, class Request>
  requires accepts<Interface, Request>
reply_of<Interface, Request> call(node& home, const Interface& receiver, message<Request> request) {
  return detail::block_on([&] { return call_async(home, receiver, std::move(request)); });
}

/// A call whose outcome nobody looks at.
template <class Interface, class Request>
  requires accepts<Interface, Request>
void send(node& home, const Interface& receiver, message<Request> request) {
  std::ignore = detail::start_call(home, receiver, std::move(request), no_time_limit);
}

/// The handle of the actor itself, also in its constructor.
template <class Interface>
[[nodiscard]] Interface own_handle(actor_context& self) {
  return caf::actor_cast<Interface>(detail::own_handle(self, detail::interface_parts<Interface>::codecs()));
}

/// A handle as a Protobuf message, for a field of your own messages. That of a name stays a name.
template <class... Signatures>
[[nodiscard]] proto::ActorAddress address_of(node& home, const actor<Signatures...>& handle) {
  return detail::address_of(home, detail::erase(handle),
                            detail::interface_parts<actor<Signatures...>>::codecs());
}

/// The handle again, on any node that has a link to the actor's. Calls that the actor does not take fail.
template <class Interface>
[[nodiscard]] Interface handle_at(node& home, const proto::ActorAddress& address) {
  return caf::actor_cast<Interface>(
      detail::handle_at(home, address, detail::interface_parts<Interface>::codecs()));
}

/// Ready when the actor has ended; it fails with the actor's first cause if that failed. It has no time
/// limit.
template <class... Signatures>
[[nodiscard]] future<void> await_end_async(node& home, const actor<Signatures...>& watched) {
  return detail::await_end(home, detail::erase(watched));
}

template <class... Signatures>
void await_end(node& home, const actor<Signatures...>& watched) {
  detail::block_on([&] { return await_end_async(home, watched); });
}

/// Ends the actor normally, after the calls that this node has made to it. Ready when it has ended.
template <class... Signatures>
[[nodiscard]] future<void> stop_async(node& home, const actor<Signatures...>& stopped) {
  return detail::stop(home, detail::erase(stopped));
}

template <class... Signatures>
void stop(node& home, const actor<Signatures...>& stopped) {
  detail::block_on([&] { return stop_async(home, stopped); });
}

/// The right to answer a call after its handler has returned. Use it only inside that actor.
template <class Reply = void>
class deferred {
public:
  deferred() = default;

  /// Takes over the call that is being handled. The handler then returns `later<Reply>`.
  explicit deferred(actor_context& self) : call_{self} {}

  template <std::same_as<Reply> Body = Reply>
  void reply(message<Body> content) const {
    call_.answer(caf::make_message(std::move(content)));
  }

  void reply() const
    requires std::is_void_v<Reply>
  {
    call_.answer({});
  }

  void fail(const error& failure) const { call_.answer(caf::make_message(reject(failure))); }

private:
  detail::open_call call_;
};

/// What becomes of an actor's messages until it has answered a call.
enum class other_messages : std::uint8_t { go_on, wait };

/// What a handler returns to answer its call with the outcome of `reply`. An error fails only the call.
template <class Reply>
[[nodiscard]] auto reply_with(actor_context& self, future<Reply> reply,
                              other_messages meanwhile = other_messages::go_on) {
  using body = typename detail::body_of<Reply>::type;
  static_assert(std::is_same_v<Reply, detail::message_or_void<body>>,
                "a reply is a troupe::message, or void");
  const deferred<body> call{self};
  // Not inside the actor, which may quit in the very turn that gives the reply.
  future<void> answered = reply.then_result([call, claim = self.at_end([call] {
    call.fail({errc::cancelled, "the actor has ended"});
  })](result<Reply>&& outcome) {
    claim();
    if (!outcome) {
      call.fail(outcome.failure());
    } else if constexpr (std::is_void_v<Reply>) {
      call.reply();
    } else {
      call.reply(std::move(outcome).value());
    }
  });
  if (meanwhile == other_messages::wait) {
    self.hold_until(std::move(answered));
  }
  return later<body>;
}

}  // namespace troupe
