// The actor through which the job reaches a node: it hears of losses, spawns actors for other nodes, and
// tells its status.

#include <troupe/runtime/membership/membership.hpp>
#include <troupe/runtime/messaging/addresses.hpp>
#include <troupe/runtime/supervision.hpp>
#include <troupe/runtime/watch/node_status.hpp>

#include <map>

namespace troupe {
namespace {

/// The types that a node lets others spawn.
struct offers {
  struct entry {
    std::type_index state;
    detail::spawn_function start;
  };

  std::map<std::string, entry> types;
  std::function<void()> on_added;
};

class agent_state {
public:
  using interface = agent_actor;
  static constexpr const char* name = "agent";

  explicit agent_state(actor_context& self) : self_{self}, offers_{node_core::of(self).service<offers>()} {
    offers_.on_added = [this, post = self.mailbox()] { post([this] { serve_spawns(); }); };
  }

  interface::behavior_type make_behavior() {
    return {[this](const message<proto::Departure>& notice) { node_core::of(self_).on_dropped(notice.body); },
            [this](message<proto::Spawn>& request) {
              waiting_.emplace_back(std::move(request), deferred<proto::ActorAddress>{self_});
              serve_spawns();
              return later<proto::ActorAddress>;
            },
            [this](const message<proto::DescribeNode>&) {
              return message<proto::NodeStatus>{describe_node(node_core::of(self_))};
            }};
  }

private:
  void serve_spawns() {
    for (auto& [request, call] : std::exchange(waiting_, {})) {
      const auto offered = offers_.types.find(request.body.type());
      if (offered == offers_.types.end()) {
        waiting_.emplace_back(std::move(request), std::move(call));
        continue;
      }
      try {
        const detail::any_actor started =
            offered->second.start(self_, request.body.arguments(), std::move(request.arrays));
        if (request.body.supervisor() != 0) {
          tie(started, request.body.supervisor());
        }
        call.reply({address_of(self_, started)});
      } catch (const error& failure) {
        call.fail(failure);
      }
    }
  }

  /// An orphan would live on beside its successor, and take the calls of those who knew it by name.
  void tie(const detail::any_actor& child, std::uint64_t supervisor) {
    router& messaging = node_core::of(self_).messaging();
    const auto owner = messaging.endpoint_of(messaging.resolve({supervisor, router::agent_number}, name));
    const std::uint64_t ticket = owner->watch(
        [&home = self_.node(), child](const result<void>&) { std::ignore = detail::stop(home, child); });
    messaging.endpoint_of(child)->watch([owner, ticket](const result<void>&) { owner->unwatch(ticket); });
  }

  actor_context& self_;
  offers& offers_;
  std::vector<std::pair<message<proto::Spawn>, deferred<proto::ActorAddress>>> waiting_;
};

}  // namespace

void spawn_agent(node& home) {
  node_core::of(home).messaging().spawn(detail::recipe_for<agent_state>(), router::agent_number);
}

agent_actor agent_on(node& home, std::uint64_t node) {
  return handle_at<agent_actor>(home, {node, router::agent_number}, agent_state::name);
}

void watch_node(actor_context& self, std::uint64_t node, const std::function<void(const error&)>& on_gone) {
  await_end_async(self, agent_on(self, node)).then(self, [on_gone] { on_gone(node_core::gone()); }, on_gone);
}

future<proto::ActorAddress> ask_agent(node& home, std::uint64_t node, const std::string& type,
                                      const std::string& arguments) {
  message<proto::Spawn> request;
  request.body.set_type(type);
  request.body.set_arguments(arguments);
  return detail::future_access::transform(
      call_async(home, agent_on(home, node), std::move(request)),
      [](const result<message<proto::ActorAddress>>& found) { return found.value().body; });
}

void detail::offer(node& home, const std::string& type, const std::type_info& state, spawn_function start) {
  const node_access core{home};
  auto& offered = core->service<offers>();
  const auto [known, added] = offered.types.emplace(type, offers::entry{state, std::move(start)});
  if (added) {
    offered.on_added();
  } else if (known->second.state != state) {
    refuse("two classes that other nodes may spawn are both named '{}'", type);
  }
}

future<detail::any_actor> detail::spawn_on(node& home, int rank, const spawn_request& request) {
  const node_access core{home};
  const result<std::uint64_t> host = core->node_of_rank(rank);
  if (!host) {
    return core->ready<any_actor>(host.failure());
  }
  core->messaging().codecs().learn(request.codecs);
  message<proto::Spawn> spawn{{}, request.arrays};
  spawn.body.set_type(request.type);
  spawn.body.set_arguments(request.arguments);
  spawn.body.set_supervisor(request.supervised && host.value() != core->self().node() ? core->self().node()
                                                                                      : 0);
  return future_access::transform(
      call_async(home, agent_on(home, host.value()), std::move(spawn)),
      [&messaging = core->messaging(), type = request.type](result<message<proto::ActorAddress>> started) {
        const actor_address address = from_proto(started.value().body);
        return messaging.resolve(address, type);
      });
}

}  // namespace troupe
