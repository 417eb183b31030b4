// The actor through which the job reaches a node: it hears of losses, spawns actors for other nodes, and
// tells its status.

#include <troupe/runtime/membership/membership.hpp>
#include <troupe/runtime/membership/offer_table.hpp>
#include <troupe/runtime/messaging/router.hpp>
#include <troupe/runtime/node/loss_tracker.hpp>
#include <troupe/runtime/node/node_core.hpp>
#include <troupe/runtime/watch/node_status.hpp>

namespace troupe {
namespace {

class agent_state {
public:
  using interface = agent_actor;
  static constexpr const char* name = "agent";

  explicit agent_state(actor_context& self) : self_{self}, core_{node_core::of(self)} {
    core_.offers().listen([this, post = self.mailbox()] { post([this] { serve_spawns(); }); });
  }

  interface::behavior_type make_behavior() {
    return {[this](const message<proto::Departure>& notice) { core_.losses().on_dropped(notice.body); },
            [this](const message<proto::LogPlace>& notice) { core_.job().set_log(notice.body); },
            [this](message<proto::Spawn>& request) {
              waiting_.emplace_back(std::move(request), respond_later<proto::ActorAddress>(self_));
              serve_spawns();
              return later<proto::ActorAddress>;
            },
            [this](const message<proto::DescribeNode>&) {
              return message<proto::NodeStatus>{core_.status().describe()};
            },
            [this](const message<proto::InspectBacklog>& request) {
              return reply_with(self_, core_.messaging().flow().inspect(request.body).then([](auto kind) {
                message<proto::BacklogState> state;
                state.body.set_kind(kind);
                return state;
              }));
            }};
  }

private:
  void serve_spawns() {
    for (auto& waiting : std::exchange(waiting_, {})) {
      if (const offer_table::provider* provide = core_.offers().find(waiting.first.body.type())) {
        waiting.second(detail::attempt([&] { return (*provide)(self_, waiting.first); }));
      } else {
        waiting_.push_back(std::move(waiting));
      }
    }
  }

  actor_context& self_;
  node_core& core_;
  std::vector<std::pair<message<proto::Spawn>, responder<proto::ActorAddress>>> waiting_;
};

}  // namespace

void spawn_agent(node& home) {
  start_service<agent_state>(home);
}

agent_actor agent_on(node& home, std::uint64_t node) {
  return service_on<agent_actor>(home, node, agent_state::name);
}

}  // namespace troupe
