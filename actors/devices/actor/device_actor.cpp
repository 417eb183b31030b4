#include <troupe/actors/devices/actor/device_actor.hpp>
#include <troupe/actors/devices/actor/operator_list.hpp>
#include <troupe/kernels/gpu/backend.hpp>
#include <troupe/messages/arrays/array_header.hpp>
#include <troupe/runtime/membership/services.hpp>

#include <deque>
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
    run_operators(variables, work);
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
    work.adopts_writes() ? variables.adopt(work.write(i), request.arrays[i])
                         : variables.write(work.write(i), request.arrays[i]);
  }
  std::vector<array> results =
      run_bound(variables, work, std::span{request.arrays}.subspan(work.write_size()));
  for (const std::string& name : work.read()) {
    results.push_back(work.shares_reads() ? variables.share(name) : variables.read(name));
  }
  for (const std::string& name : work.release()) {
    variables.release(name);
  }
  return results;
}

/// The workspaces of a device's clients.
class workspace_table {
public:
  workspace_table(actor_context& self, device_context context, std::function<void()> on_eviction)
      : self_{self}, context_{std::move(context)}, on_eviction_{std::move(on_eviction)} {}

  [[nodiscard]] device_backend& backend() const { return *context_.backend; }

  workspace& open(const proto::WorkspaceId& id) {
    const auto [client, is_new] = clients_.try_emplace(id.node());
    if (is_new) {
      const auto forget = [this, node = id.node()](const auto&...) {
        clients_.erase(node);
        on_eviction_();
      };
      watch_node(self_, id.node(), forget);
    }
    return client->second.try_emplace(id.number(), context_).first->second;
  }

  void close(const proto::WorkspaceId& id) {
    if (const auto client = clients_.find(id.node()); client != clients_.end()) {
      client->second.erase(id.number());
      on_eviction_();
    }
  }

  [[nodiscard]] message<proto::DeviceDone> done(std::vector<array> results) const {
    message<proto::DeviceDone> made{{}, std::move(results)};
    made.body.set_bytes_in_use(*context_.bytes_in_use);
    return made;
  }

private:
  actor_context& self_;
  device_context context_;
  std::function<void()> on_eviction_;
  std::map<std::uint64_t, std::map<std::uint64_t, workspace>> clients_;  // By node, then by number.
};

/// For a device that has done its work when its kernels return.
class device_state {
public:
  using interface = device_actor;
  static constexpr const char* name = "device";

  device_state(actor_context& self, device_context context) : workspaces_{self, std::move(context), [] {}} {}

  interface::behavior_type make_behavior() {
    return {[this](message<proto::DeviceWork>& request) -> answer<proto::DeviceDone> {
              auto results = detail::attempt(
                  [&] { return carry_out(workspaces_.open(request.body.workspace()), request); });
              if (!results) {
                return reject(results.failure());
              }
              return workspaces_.done(std::move(results).value());
            },
            [this](const message<proto::WorkspaceId>& closed) { workspaces_.close(closed.body); }};
  }

private:
  workspace_table workspaces_;
};

/// Queues each message's work on the GPU and returns to its mailbox. Another thread waits for the oldest work
/// and fetches its results, and its end comes back as a message.
class gpu_state {
public:
  using interface = device_actor;
  static constexpr const char* name = "GPU";

  gpu_state(actor_context& self, device_context context)
      : self_{self}, workspaces_{self, std::move(context), [this] { queue().collect(); }} {}

  interface::behavior_type make_behavior() {
    return {[this](message<proto::DeviceWork>& request) {
              in_turn([this, request = std::move(request),
                       call = deferred<proto::DeviceDone>{self_}]() mutable { launch(request, call); });
              return later<proto::DeviceDone>;
            },
            [this](const message<proto::WorkspaceId>& closed) {
              in_turn([this, id = closed.body] { workspaces_.close(id); });
            }};
  }

private:
  struct flight {
    deferred<proto::DeviceDone> call;
    result<std::vector<array>> results;
    std::function<void()> wait;
    std::vector<array> lent;
    bool reads;  // Until it has landed, later work could change the variables that it reads.
  };

  [[nodiscard]] gpu::backend& queue() const { return gpu::backend::of(workspaces_.backend()); }

  void in_turn(std::function<void()> step) {
    waiting_.push_back(std::move(step));
    go_on();
  }

  void go_on() {
    for (; !waiting_.empty() && (flights_.empty() || !flights_.back().reads); waiting_.pop_front()) {
      waiting_.front()();
    }
  }

  void launch(message<proto::DeviceWork>& request, const deferred<proto::DeviceDone>& call) {
    workspace& variables = workspaces_.open(request.body.workspace());
    result<std::vector<array>> results = detail::attempt([&] { return carry_out(variables, request); });
    flights_.push_back({call, std::move(results), variables.finish(), std::move(request.arrays),
                        request.body.read_size() > 0});
    if (flights_.size() == 1) {
      watch_oldest();
    }
  }

  void watch_oldest() {
    self_.node()
        .offload(std::exchange(flights_.front().wait, nullptr), offload_start::at_once)
        .then(self_, [this] { land({}); }, [this](const error& failure) { land(failure); });
  }

  void land(const result<void>& outcome) {
    flight oldest = std::move(flights_.front());
    flights_.pop_front();
    queue().collect();
    if (oldest.results && outcome) {
      oldest.call.reply(workspaces_.done(std::move(oldest.results).value()));
    } else {
      const error failure = oldest.results ? outcome.failure() : oldest.results.failure();
      if (queue().card()->is_broken()) {
        self_.quit((outcome ? failure : outcome.failure()).during("its context is broken"));
        flights_.push_front(std::move(oldest));  // It fails with the actor, like the rest.
        return;
      }
      oldest.call.fail(failure);
    }
    if (!flights_.empty()) {
      watch_oldest();
    }
    go_on();
  }

  actor_context& self_;
  std::deque<std::function<void()>> waiting_;
  std::deque<flight> flights_;
  workspace_table
      workspaces_;  // Last, so that the GPU has finished before the calls fail and their memory goes.
};

const node_local<std::uint64_t> workspaces_opened;

}  // namespace

device_actor spawn_device(node& home, device_context context) {
  const bool queues = dynamic_cast<gpu::backend*>(context.backend.get()) != nullptr;
  return queues ? spawn<gpu_state>(home, std::move(context)) : spawn<device_state>(home, std::move(context));
}

device_session::device_session(node& home, device_actor target)
    : home_{home.share()},
      target_{std::move(target)},
      local_{address_of(home, target_).node() == home_->id()} {
  workspace_.set_node(home_->id());
  const node_lock lock{home};
  workspace_.set_number(++workspaces_opened.on(home));
}

device_session::~device_session() {
  send(*home_, target_, message<proto::WorkspaceId>{workspace_});
}

node& device_session::home() const {
  return *home_;
}

future<message<proto::DeviceDone>> device_session::submit(message<proto::DeviceWork> work,
                                                          time_limit limit) const {
  *work.body.mutable_workspace() = workspace_;
  return call_async(*home_, target_, std::move(work), limit);
}

void device_session::note_failure(error failure, std::shared_ptr<const bool> is_seen) const {
  std::erase_if(failures_, [](const auto& earlier) { return *earlier.second; });
  // Only the first unseen one is reported, so none matters after one whose future has gone.
  if (std::ranges::none_of(failures_, [](const auto& earlier) { return earlier.second.use_count() == 1; })) {
    failures_.emplace_back(std::move(failure), std::move(is_seen));
  }
}

void device_session::check_earlier_calls() const {
  for (const auto& [failure, is_seen] : std::exchange(failures_, {})) {
    if (!*is_seen) {
      throw failure.during("an earlier call has failed, and nobody has looked at its future");
    }
  }
}

}  // namespace troupe
