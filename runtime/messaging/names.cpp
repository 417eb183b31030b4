// Both sides of a name: keeping its entry at membership up to date, and following that entry.

#include <troupe/messages/failure.hpp>
#include <troupe/runtime/directory.hpp>
#include <troupe/runtime/membership/membership.hpp>
#include <troupe/runtime/messaging/addresses.hpp>
#include <troupe/runtime/messaging/name_claim.hpp>

namespace troupe {
namespace {

struct name_table {
  std::map<std::string, detail::any_actor> handles;
  std::uint64_t claims = 0;
};

/// Passes calls to the actor that has the name, and holds them while it is being looked up.
class named_endpoint final : public endpoint {
public:
  named_endpoint(router& owner, const std::string& name, std::optional<int> rank)
      : endpoint{owner, {}, fmt::format("actor '{}'", name)}, name_{name}, rank_{rank} {}

  void deliver(std::uint64_t call, caf::message content) override {
    if (holder_) {
      owner().route(*owner().endpoint_of(holder_), call, std::move(content));
    } else {
      held_.emplace_back(call, std::move(content));
      look_up();
    }
  }

  std::uint64_t watch(watcher callback) override {
    const std::uint64_t ticket = endpoint::watch(std::move(callback));
    look_up();
    return ticket;
  }

private:
  void look_up() {
    if (holder_ || std::exchange(looking_, true)) {
      return;
    }
    message<proto::Lookup> request;
    request.body.set_name(name_);
    if (rank_) {
      request.body.set_rank(*rank_);
    }
    *request.body.mutable_stale() = to_proto(stale_);
    node& home = owner().public_node();
    detail::future_access::when_ready(
        detail::typed_call(home, membership_of(home), std::move(request), detail::patience::unlimited),
        [this, keep = shared_from_this()](const result<message<proto::Publish>>& found) {
          looking_ = false;
          if (!found) {
            give_up(found.failure());
          } else if (const proto::Publish& entry = found.value().body; entry.has_ended()) {
            give_up(entry.ended().code() == 0 ? result<void>{} : from_proto(entry.ended()));
          } else {
            follow(from_proto(entry.address()));
          }
        });
  }

  void follow(actor_address address) {
    stale_ = address;
    holder_ = owner().resolve(address, label());
    owner().endpoint_of(holder_)->watch([this, keep = shared_from_this()](const result<void>&) {
      holder_ = nullptr;
      look_up();
    });
    for (auto& [call, content] : std::exchange(held_, {})) {
      deliver(call, std::move(content));
    }
  }

  /// The name may be given again later, so this endpoint itself never ends.
  void give_up(const result<void>& outcome) {
    for (const auto& [call, content] : std::exchange(held_, {})) {
      owner().answer(call, as_failure(outcome, label()), owner().self().rank());
    }
    tell_watchers(outcome);
  }

  std::string name_;
  std::optional<int> rank_;
  detail::any_actor holder_;
  actor_address stale_;
  bool looking_ = false;
  std::vector<std::pair<std::uint64_t, caf::message>> held_;
};

message<proto::Publish> entry_for(node& home, const std::string& name, std::uint64_t claim) {
  message<proto::Publish> entry;
  entry.body.set_name(name);
  entry.body.set_owner(node_core::of(home).self().node());
  entry.body.set_claim(claim);
  return entry;
}

}  // namespace

name_claim::name_claim(node& home, std::string name)
    : home_{node_core::of(home).handle()},
      name_{std::move(name)},
      number_{++node_core::of(home).service<name_table>().claims} {}

future<void> name_claim::publish(std::optional<actor_address> address) const {
  message<proto::Publish> entry = entry_for(home_, name_, number_);
  if (address) {
    *entry.body.mutable_address() = to_proto(*address);
  }
  return call_async(home_, membership_of(home_), std::move(entry));
}

void name_claim::end(const result<void>& outcome) const {
  message<proto::Publish> entry = entry_for(home_, name_, number_);
  *entry.body.mutable_ended() = outcome ? proto::Failure{} : to_proto(outcome.failure());
  send(home_, membership_of(home_), std::move(entry));
}

std::string detail::node_scoped(const std::string& name, int rank) {
  return fmt::format("{}@{}", name, rank);
}

future<void> detail::give_name(node& home, const any_actor& named, const std::string& name) {
  const node_access core{home};
  endpoint& target = *core->messaging().endpoint_of(named);
  if (target.address() == actor_address{}) {
    refuse("{} is a name itself, and cannot be given another", target.label());
  }
  const name_claim claim{home, name};
  future<void> published = claim.publish(target.address());
  target.watch([claim](const result<void>& outcome) { claim.end(outcome); });
  return published;
}

detail::any_actor detail::find(node& home, const std::string& name, std::optional<int> rank,
                               const codec_list& codecs) {
  const node_access core{home};
  router& messaging = core->messaging();
  messaging.codecs().learn(codecs);
  any_actor& handle = core->service<name_table>().handles[name];
  if (!handle) {
    handle = messaging.make_handle(std::make_shared<named_endpoint>(messaging, name, rank));
  }
  return handle;
}

}  // namespace troupe
