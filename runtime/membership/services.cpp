#include <troupe/runtime/membership/head_calls.hpp>
#include <troupe/runtime/membership/membership.hpp>
#include <troupe/runtime/membership/offer_table.hpp>
#include <troupe/runtime/messaging/router.hpp>
#include <troupe/runtime/node/joiner.hpp>
#include <troupe/runtime/node/node_core.hpp>

#include <xxhash.h>

namespace troupe {

proto::ActorAddress detail::service_address(std::uint64_t node, std::string_view name) {
  constexpr std::uint64_t first = actor_address::first_service;
  proto::ActorAddress address = to_proto({node, first + (XXH3_64bits(name.data(), name.size()) % first)});
  address.set_name(name.data(), name.size());
  return address;
}

void detail::start_service(node& home, const actor_recipe& recipe) {
  node_access(home)->messaging().actors().spawn(recipe, service_address(home.id(), recipe.name).actor());
}

void offer_actor(node& home, const std::string& name,
                 std::function<proto::ActorAddress(node& home, const std::string& arguments)> provide) {
  node_access(home)->offers().add(name, typeid(void),
                                  [provide = std::move(provide)](node& host, message<proto::Spawn>& request) {
                                    return provide(host, request.body.arguments());
                                  });
}

void withdraw_offer(node& home, const std::string& name) {
  node_access(home)->offers().remove(name);
}

future<proto::ActorAddress> ask_for(node& home, std::uint64_t node, const std::string& name,
                                    const std::string& arguments) {
  message<proto::Spawn> request;
  request.body.set_type(name);
  request.body.set_arguments(arguments);
  return call_async(home, agent_on(home, node), std::move(request))
      .then([](message<proto::ActorAddress> found) { return std::move(found.body); });
}

future<std::uint64_t> reach(node& home, const std::string& address) {
  return node_access(home)->joining().reach(address);
}

void watch_node(actor_context& self, std::uint64_t node, const std::function<void(const error&)>& on_gone) {
  await_end_async(self, agent_on(self, node))
      .then_result([&home = *self.node().share()](const result<void>& end) {
        return await_records(home).then(
            [end] { return std::optional{end ? node_core::gone() : end.failure()}; });
      })
      .then(
          self, [on_gone](const std::optional<error>& cause) { on_gone(cause.value()); },
          [](const error&) {});
}

}  // namespace troupe
