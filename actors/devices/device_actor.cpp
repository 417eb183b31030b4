#include <troupe/actors/devices/device_actor.hpp>
#include <troupe/messages/array_header.hpp>
#include <troupe/runtime/membership/membership.hpp>
#include <troupe/runtime/messaging/addresses.hpp>

#include <map>

namespace troupe {
namespace {

std::vector<array> run_bound(workspace& variables, proto::DeviceWork& work, std::span<const array> bound) {
  std::vector<array> returned;
  const result<void> outcome = detail::attempt([&] {
    for (int i = 0; i < work.bind_size(); ++i) {
      const proto::DeviceWork::Binding& binding = work.bind(i);
      variables.bind(binding.name(),
                     binding.returned() ? returned.emplace_back(array::copy_of(bound[i])) : bound[i]);
    }
    for (const proto::DeviceWork::Part& part : work.parts()) {
      variables.bind_part(part.name(), part.variable(), part.first(), part.count());
    }
    for (operator_descriptor& descriptor : *work.mutable_operators()) {
      variables.run(std::move(descriptor));
    }
  });
  variables.unbind();
  outcome.value();
  return returned;
}

std::vector<array> carry_out(workspace& variables, message<proto::DeviceWork>& request) {
  proto::DeviceWork& work = request.body;
  if (std::cmp_not_equal(request.arrays.size(), work.write_size() + work.bind_size())) {
    refuse("{} arrays came for {} names", request.arrays.size(), work.write_size() + work.bind_size());
  }
  for (const proto::DeviceWork::Allocation& allocation : work.allocate()) {
    variables.allocate(allocation.name(), read_spec(allocation.spec()));
  }
  for (int i = 0; i < work.write_size(); ++i) {
    variables.write(work.write(i), request.arrays[i]);
  }
  std::vector<array> results =
      run_bound(variables, work, std::span{request.arrays}.subspan(work.write_size()));
  for (const std::string& name : work.read()) {
    results.push_back(variables.read(name));
  }
  for (const std::string& name : work.release()) {
    variables.release(name);
  }
  return results;
}

class device_state {
public:
  using interface = device_actor;
  static constexpr const char* name = "device";

  device_state(actor_context& self, device_context context) : self_{self}, context_{std::move(context)} {}

  interface::behavior_type make_behavior() {
    return {[this](message<proto::DeviceWork>& request) -> answer<proto::DeviceDone> {
              auto results = detail::attempt(
                  [&] { return carry_out(workspace_for(request.body.workspace()), request); });
              if (!results) {
                return reject(results.failure());
              }
              message<proto::DeviceDone> done{{}, std::move(results).value()};
              done.body.set_bytes_in_use(context_.bytes_in_use);
              return done;
            },
            [this](const message<proto::WorkspaceId>& closed) {
              if (const auto client = clients_.find(closed.body.node()); client != clients_.end()) {
                client->second.erase(closed.body.number());
              }
            }};
  }

private:
  workspace& workspace_for(const proto::WorkspaceId& id) {
    const auto [client, is_new] = clients_.try_emplace(id.node());
    if (is_new) {  // A node's agent ends when the node does.
      const auto forget = [this, node = id.node()](const auto&...) { clients_.erase(node); };
      ended(self_, handle_at<agent_actor>(self_, {id.node(), router::agent_number}, "agent"))
          .then(self_, forget, forget);
    }
    return client->second.try_emplace(id.number(), context_).first->second;
  }

  actor_context& self_;
  device_context context_;
  std::map<std::uint64_t, std::map<std::uint64_t, workspace>> clients_;  // By node, then by number.
};

struct workspace_counter {
  std::uint64_t opened = 0;
};

}  // namespace

device_actor spawn_device(node& home, device_context context) {
  return spawn<device_state>(home, std::move(context));
}

device_session::device_session(node& home, device_actor target)
    : core_{node_core::of(home).shared_from_this()},
      target_{std::move(target)},
      local_{address_of(home, target_).node() == core_->self().node()} {
  workspace_.set_node(core_->self().node());
  workspace_.set_number(++node_access(home)->service<workspace_counter>().opened);
}

device_session::~device_session() {
  send(core_->handle(), target_, message<proto::WorkspaceId>{workspace_});
}

future<message<proto::DeviceDone>> device_session::submit(message<proto::DeviceWork> work,
                                                          detail::patience limit) const {
  *work.body.mutable_workspace() = workspace_;
  return detail::typed_call(core_->handle(), target_, std::move(work), limit);
}

}  // namespace troupe
