// The functions of actor.hpp that are not templates.

#include <troupe/messages/schemas/membership.pb.h>
#include <troupe/runtime/messaging/local_actor.hpp>
#include <troupe/runtime/messaging/names.hpp>
#include <troupe/runtime/messaging/router.hpp>
#include <troupe/runtime/node/node_core.hpp>

#include <cxxabi.h>

#include <cstdlib>

namespace troupe::detail {

std::string readable_name(const std::type_info& type) {
  const std::unique_ptr<char, decltype(&std::free)> demangled{
      abi::__cxa_demangle(type.name(), nullptr, nullptr, nullptr), std::free};
  std::string name = demangled ? demangled.get() : type.name();
  constexpr std::string_view noise = "(anonymous namespace)::";
  for (std::size_t at = name.find(noise); at != std::string::npos; at = name.find(noise)) {
    name.erase(at, noise.size());
  }
  return name;
}

any_actor spawn(node& home, const actor_recipe& recipe) {
  return node_access(home)->messaging().actors().spawn(recipe);
}

future<caf::message> call(node& home, const any_actor& receiver, caf::message content, const call_type& type,
                          time_limit limit) {
  for (bool may_block = environment::held() == nullptr;; may_block = false) {
    future<void> room;
    local_actor* caller = nullptr;
    {
      const node_access core{home};
      if (core->has_left()) {
        return ready_future<caf::message>(node_core::gone());
      }
      router& messaging = core->messaging();
      const std::shared_ptr<endpoint> called = messaging.actors().endpoint_of(receiver);
      if (!may_block || !messaging.flow().is_full(*called)) {
        messaging.codecs().learn(type);
        return messaging.call(called, std::move(content), *type.request, limit);
      }
      room = messaging.flow().await_room(called);
      caller = local_actor::running_on(messaging);
      if (caller != nullptr) {
        caller->note_blocked_on(called);
      }
    }
    const result<void> waited = room.get_result();
    if (caller != nullptr) {
      const node_lock lock{home};
      caller->note_blocked_on(nullptr);
    }
    if (!waited) {
      return ready_future<caf::message>(waited.failure());
    }
  }
}

future<void> await_end(node& home, const any_actor& watched) {
  return future_from([&] {
    const node_access core{home};
    const auto state = std::make_shared<future_state<void>>(core->loop());
    const std::shared_ptr<endpoint> target = core->messaging().actors().endpoint_of(watched);
    state->await(std::nullopt, [label = target->label()] { return "waiting for " + label + " to end"; });
    const std::uint64_t ticket =
        target->watch([state](const result<void>& outcome) { state->complete(outcome); });
    return future{state}.then_result([weak = std::weak_ptr{target}, ticket](result<void> outcome) {
      if (const auto alive = weak.lock()) {  // After a cancellation or a time limit.
        alive->unwatch(ticket);
      }
      return outcome;
    });
  });
}

future<void> stop(node& home, const any_actor& stopped) {
  return future_from([&] {
    // An actor that has ended, for whatever reason, is stopped enough.
    return call(home, stopped, caf::make_message(message<proto::Stop>{}), {&codec_of<proto::Stop>(), nullptr},
                time_limit::usual)
        .then_result([](const result<caf::message>& outcome) {
          return !outcome && outcome.failure().code() == errc::timed_out ? outcome.failure() : result<void>{};
        });
  });
}

any_actor own_handle(actor_context& self, const codec_list& codecs) {
  const node_access core{self};
  core->messaging().codecs().learn(codecs);
  const auto& actor = static_cast<const local_actor&>(self);
  return core->messaging().actors().resolve(actor.address(), actor.name());
}

proto::ActorAddress address_of(node& home, const any_actor& handle, const codec_list& codecs) {
  const node_access core{home};
  core->messaging().codecs().learn(codecs);
  return core->messaging().actors().endpoint_of(handle)->describe();
}

any_actor handle_at(node& home, const proto::ActorAddress& address, const codec_list& codecs) {
  const node_access core{home};
  core->messaging().codecs().learn(codecs);
  if (address.actor() != 0) {
    return core->messaging().actors().resolve(from_proto(address), address.name());
  }
  if (address.name().empty()) {
    refuse("the actor's address is empty");
  }
  return core->names().find(address.name(),
                            address.has_rank() ? std::optional{address.rank()} : std::nullopt);
}

}  // namespace troupe::detail
