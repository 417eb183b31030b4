// Both sides of a name: keeping its entry at membership up to date, and following that entry.

#include <troupe/messages/schemas/failure.hpp>
#include <troupe/runtime/directory.hpp>
#include <troupe/runtime/links/link_table.hpp>
#include <troupe/runtime/membership/membership.hpp>
#include <troupe/runtime/messaging/names.hpp>
#include <troupe/runtime/messaging/relay.hpp>
#include <troupe/runtime/messaging/router.hpp>
#include <troupe/runtime/node/node_core.hpp>

namespace troupe {
namespace {

/// Membership answers in order. So when this is ready, the node has heard if `name` was given before.
future<void> catch_up_on(node& home, const std::string& name) {
  message<proto::Lookup> request;
  request.body.set_name(name);
  request.body.set_at_once(true);
  return call_membership(home, std::move(request), no_time_limit)
      .then_result([](const result<message<proto::Publish>>&) {});
}

/// Passes messages to the actor that has the name, and holds them while there is none.
class named_endpoint final : public endpoint {
public:
  named_endpoint(router& owner, const std::string& name, std::optional<int> rank)
      : endpoint{owner, {}, fmt::format("actor '{}'", name), -1}, name_{name}, rank_{rank} {}

  [[nodiscard]] proto::ActorAddress describe() const override {
    proto::ActorAddress wire;
    wire.set_name(name_);
    if (rank_) {
      wire.set_rank(*rank_);
    }
    return wire;
  }

  [[nodiscard]] std::optional<actor_address> receiver() const override {
    return holder_ ? std::optional{holder_->address()} : std::nullopt;
  }

  [[nodiscard]] bool knows_receiver() override {
    if (state_ == state::unknown) {
      look_up(state::asking);
    }
    return state_ == state::waiting ? checks_ == 0 : state_ != state::asking;
  }

  void check_receiver() override {
    if (state_ == state::asking || state_ == state::waiting) {
      ++checks_;
      check_again();
    }
  }

  void deliver(caf::mailbox_element_ptr& letter) override {
    if (holder_) {
      owner().route(*holder_, std::move(letter));
      return;
    }
    if (held_.empty() && !name_.starts_with("troupe/")) {
      reminder_.emplace(owner().public_node());
      std::ignore =
          reminder_->get_future().waiting_for(fmt::format("an actor to be given the name '{}'", name_));
    }
    held_.push_back(std::move(letter));
    std::ignore = knows_receiver();
  }

  std::uint64_t watch(watcher callback) override {
    const std::uint64_t ticket = endpoint::watch(std::move(callback));
    std::ignore = knows_receiver();
    return ticket;
  }

private:
  enum class state : std::uint8_t {
    unknown,
    asking,   // Membership answers at once.
    waiting,  // Nobody has the name. Membership answers when that changes.
    found,
    ended,  // Only while it fails the calls that have waited.
  };

  void check_again() {
    // The answer that is on its way may say that nobody has the name. The lookup that waits comes after it.
    catch_up_on(owner().public_node(), name_)
        .on_ready([this, keep = shared_from_this(), was = state_](const result<void>&) {
          if (was == state::asking && state_ == state::waiting) {
            check_again();
          } else {
            --checks_;
            owner().on_receiver_known();
          }
        });
  }

  void look_up(state next) {
    state_ = next;
    message<proto::Lookup> request;
    request.body.set_name(name_);
    if (rank_) {
      request.body.set_rank(*rank_);
    }
    *request.body.mutable_stale() = to_proto(stale_);
    request.body.set_at_once(next == state::asking);
    node& home = owner().public_node();
    call_membership(home, std::move(request), no_time_limit)
        .on_ready([this, &home, keep = shared_from_this()](const result<message<proto::Publish>>& found) {
          if (found && found.value().body.owner() != 0 && found.value().body.owner() != home.id()) {
            node_core::of(home).names().note(found.value().body, false);
          }
          if (!found) {
            give_up(found.failure());
          } else if (const proto::Publish& entry = found.value().body; entry.has_ended()) {
            give_up(entry.ended().code() == 0 ? result<void>{} : from_proto(entry.ended()));
          } else {
            entry.has_address() ? follow(from_proto(entry.address())) : look_up(state::waiting);
            owner().on_receiver_known();
          }
        });
  }

  void follow(actor_address address) {
    state_ = state::found;
    stale_ = address;
    actor_table& actors = owner().actors();
    const std::shared_ptr<endpoint> holder = holder_ = actors.endpoint_of(actors.resolve(address, label()));
    holder->watch([this, keep = shared_from_this()](const result<void>&) {
      holder_ = nullptr;
      look_up(state::waiting);
    });
    reminder_.reset();
    for (caf::mailbox_element_ptr& letter : std::exchange(held_, {})) {
      deliver(letter);
    }
  }

  /// The name may be given again later, so this endpoint itself never ends.
  void give_up(const result<void>& outcome) {
    state_ = state::ended;
    owner().on_receiver_known();  // The calls that have waited for this lookup are held now.
    state_ = state::unknown;
    reminder_.reset();
    for (const caf::mailbox_element_ptr& letter : std::exchange(held_, {})) {
      bounce(letter->sender, letter->mid, as_failure(outcome, label()));
    }
    tell_watchers(outcome);
  }

  std::string name_;
  std::optional<int> rank_;
  state state_ = state::unknown;
  int checks_ = 0;  // Calls that wait to learn whether the name had been given when they were made.
  std::shared_ptr<endpoint> holder_;
  actor_address stale_;
  std::vector<caf::mailbox_element_ptr> held_;
  std::optional<promise<>> reminder_;  // While messages are held.
};

message<proto::Publish> entry_for(node& home, const std::string& name, std::uint64_t claim) {
  message<proto::Publish> entry;
  entry.body.set_name(name);
  entry.body.set_owner(home.id());
  entry.body.set_claim(claim);
  return entry;
}

future<void> publish_entry(node& home, const message<proto::Publish>& entry, time_limit limit) {
  return call_membership(home, entry, limit).then([&home, entry] {
    node_core::of(home).names().note(entry.body, true);
  });
}

}  // namespace

name_claim::name_claim(node& home, std::string name)
    : home_{node_core::of(home).handle()},
      name_{std::move(name)},
      number_{node_core::of(home).names().next_claim()} {}

future<void> name_claim::publish(std::optional<actor_address> address, bool outlives_owner) const {
  message<proto::Publish> entry = entry_for(home_, name_, number_);
  entry.body.set_outlives_owner(outlives_owner);
  if (address) {
    *entry.body.mutable_address() = to_proto(*address);
  }
  return publish_entry(home_, entry, time_limit::usual);
}

void name_claim::end(const result<void>& outcome) const {
  message<proto::Publish> entry = entry_for(home_, name_, number_);
  *entry.body.mutable_ended() = outcome ? proto::Failure{} : to_proto(outcome.failure());
  std::ignore = publish_entry(home_, entry, no_time_limit);
}

std::string detail::node_scoped(const std::string& name, int rank) {
  return fmt::format("{}@{}", name, rank);
}

void name_table::recollect(proto::Recollection& told) const {
  std::ranges::for_each(known_, [&](const auto& entry) { *told.add_names() = entry.second; });
}

detail::any_actor name_table::find(const std::string& name, std::optional<int> rank) {
  detail::any_actor& handle = handles_[name];
  if (!handle) {
    handle = make_stand_in(std::make_shared<named_endpoint>(owner_, name, rank));
  } else if (handle->get()->getf(caf::abstract_actor::is_terminated_flag)) {  // For CAF's monitors.
    handle = make_stand_in(owner_.actors().endpoint_of(handle));
  }
  return handle;
}

future<void> detail::give_name(node& home, const any_actor& named, const std::string& name,
                               const codec_list& codecs) {
  const node_access core{home};
  core->messaging().codecs().learn(codecs);
  const std::shared_ptr<endpoint> target = core->messaging().actors().endpoint_of(named);
  const actor_address address = target->address();
  if (address == actor_address{}) {
    refuse("{} is a name itself, and cannot be given another", target->label());
  }
  const auto is_on_peer = [&links = core->links().member_links(), address] {
    return links.contains(address.node);
  };
  const bool outlives_owner = is_on_peer();
  const name_claim claim{home, name};
  future<void> published = claim.publish(address, outlives_owner);
  // Membership would see the end by itself, but this node may want the name again before that.
  target->watch([claim, outlives_owner, is_on_peer](const result<void>& outcome) {
    if (!outlives_owner || is_on_peer()) {
      claim.end(outcome);
    }
  });
  if (!core->names().is_in_use(name)) {
    return published;
  }
  // The calls that have waited here for the name go before any that the giver makes next.
  return published.then([&own = core->handle(), name] { return catch_up_on(own, name); });
}

detail::any_actor detail::find(node& home, const std::string& name, std::optional<int> rank,
                               const codec_list& codecs) {
  const node_access core{home};
  core->messaging().codecs().learn(codecs);
  return core->names().find(name, rank);
}

}  // namespace troupe
