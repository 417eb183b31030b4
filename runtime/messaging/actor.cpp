// The functions of actor.hpp that are not templates.

#include <troupe/messages/membership.pb.h>
#include <troupe/runtime/messaging/router.hpp>
#include <troupe/runtime/node_core.hpp>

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
  return node_access(home)->messaging().spawn(recipe);
}

future<caf::message> call(node& home, const any_actor& receiver, caf::message content, patience limit) {
  const bool may_block = environment::held() == nullptr;
  const node_access core{home};
  if (!core->has_messaging()) {
    return core->ready<caf::message>(node_core::gone());
  }
  return core->messaging().call(receiver, std::move(content), limit, may_block);
}

future<void> await_end(node& home, const any_actor& watched) {
  const node_access core{home};
  const auto state = std::make_shared<future_state<void>>(core->home());
  core->messaging().endpoint_of(watched)->watch(
      [state](const result<void>& outcome) { state->complete(outcome); });
  return future{state};
}

future<void> stop(node& home, const any_actor& stopped) {
  // An actor that has ended, for whatever reason, is stopped enough.
  return future_access::transform(
      call(home, stopped, caf::make_message(message<proto::Stop>{}), patience::node_timeout),
      [](const result<caf::message>& outcome) {
        if (!outcome && outcome.failure().code() == errc::timed_out) {
          throw error{outcome.failure()};
        }
      });
}

}  // namespace troupe::detail
