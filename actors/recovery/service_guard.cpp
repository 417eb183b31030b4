#include <troupe/actors/recovery/custodian.hpp>
#include <troupe/actors/recovery/head_actors.hpp>
#include <troupe/actors/recovery/launcher_hooks.hpp>
#include <troupe/actors/recovery/service_guard.hpp>
#include <troupe/runtime/links/data_plane.hpp>
#include <troupe/runtime/node/job_view.hpp>

#include <algorithm>
#include <map>
#include <utility>
#include <vector>

namespace troupe {
namespace {

constexpr const char* guard_offer = "troupe/guard";

using guard_actor = actor<takes<proto::AwaitFirstSnapshot>>;

class guard_state {
public:
  using interface = guard_actor;
  static constexpr const char* name = "the parameter service";

  guard_state(actor_context& self, proto::Service service)
      : self_{self},
        service_{std::move(service)},
        custodian_{self, [&self](std::uint64_t, const error& cause) { self.quit(cause); }} {
    const job_view& job = job_view::of(self_);
    for (const proto::Service::Place& place : service_.places()) {
      const link* route = data_plane::of(self_).link_to(place.shard().node());
      if (route == nullptr && place.shard().node() != job.self().node()) {
        self_.quit(error{errc::lost_peer, "a shard was lost before the first snapshot"});
        return;
      }
      const proto::Member& who = route != nullptr ? route->peer() : job.self();
      custodian_.add({who, place.shard()});
      nodes_.push_back(who.node());
      proto::RunEvent event;
      event.set_kind(proto::RunEvent::IRREPLACEABLE);
      *event.add_seats()->mutable_member() = who;
      launcher_hooks::of(self_).on_event(event);
      watch_node(self_, who.node(), [this, who](const error& cause) { go_back(who, cause); });
    }
    custodian_.adopt(service_, nodes_);
    capture(0);
  }

  interface::behavior_type make_behavior() {
    return {[this](const message<proto::AwaitFirstSnapshot>&) {
      const deferred<> call{self_};
      custodian_.restorable_step() ? call.reply() : waiting_.push_back(call);
      return later<>;
    }};
  }

private:
  /// `updates` counts from the start of the generation.
  void capture(std::int64_t updates) {
    const proto::Service& current = custodian_.shards().service().body;
    // A step is a push of each trainer.
    const std::int64_t step =
        current.first_step() +
        (consistency_of(current.catalog()).is_sync() ? updates : updates / current.trainers());
    custodian_.capture(updates, updates, [this, updates, step](std::int64_t version) {
      service_.set_first_step(step);
      service_.set_version(version);
      std::ranges::for_each(std::exchange(waiting_, {}), [](const auto& call) { call.reply(); });
      std::ranges::for_each(std::exchange(lost_ranks_, {}),
                            [this](int rank) { self_.node().recovered(rank); });
      rest(updates);
    });
  }

  void rest(std::int64_t captured) {
    cancel_rest_ = self_.heartbeat(duration{service_.snapshot_nanoseconds()}, [this, captured] {
      // Every push goes to every shard, so those that are behind will reach the count of the one ahead.
      custodian_.then(hold(true), [this, captured](const std::vector<message<proto::Held>>& counts) {
        const auto most =
            std::ranges::max(counts, {}, [](const auto& held) { return held.body.updates(); }).body.updates();
        if (most > captured) {
          capture(most);
        } else {
          std::ignore = hold(false);
          rest(captured);
        }
      });
    });
  }

  future<std::vector<message<proto::Held>>> hold(bool held) {
    message<proto::Hold> order;
    order.body.set_service(custodian_.shards().service().body.id());
    order.body.set_release(!held);
    std::vector<future<message<proto::Held>>> counts;
    for (const shard_set::member& shard : custodian_.shards().members()) {
      counts.push_back(call_async(self_, shard.actor, order, no_time_limit));
    }
    return when_all(std::move(counts));
  }

  void go_back(const proto::Member& lost, const error& cause) {
    cancel_rest_();
    std::erase(nodes_, lost.node());
    custodian_.remove(lost.node());
    lost_ranks_.push_back(lost.rank());
    if (!custodian_.restorable_step()) {
      self_.quit(cause.during("no whole snapshot of the parameters is left"));
      return;
    }
    service_.set_cause(cause.what());
    custodian_.halt([this] {
      proto::Rebuild order;
      *order.mutable_service() = service_;
      custodian_.rebuild(order, nodes_, static_cast<int>(nodes_.size()), [this] { capture(0); });
    });
  }

  actor_context& self_;
  proto::Service service_;  // With the step and the version of the committed snapshot.
  custodian custodian_;
  std::vector<std::uint64_t> nodes_;
  std::vector<int> lost_ranks_;
  std::vector<deferred<>> waiting_;
  std::function<void()> cancel_rest_ = [] {};
};

const node_local<std::map<std::uint64_t, guard_actor>> guards_by_service;

future<guard_actor> find_guard(node& home, const proto::Service& service) {
  return find_on_head<guard_actor>(home, guard_offer, service.SerializeAsString());
}

}  // namespace

void offer_guards(node& head) {
  offer_actor(head, guard_offer, [](node& home, const std::string& arguments) {
    proto::Service service;
    service.ParseFromString(arguments);
    guard_actor& guard = guards_by_service.on(home)[service.id()];
    if (!guard) {
      guard = spawn<guard_state>(home, service);
    }
    return address_of(home, guard);
  });
}

void check_can_guard(node& home, const proto::Service& service) {
  for (const proto::Service::Place& place : service.places()) {
    if (place.shard().node() != home.id() &&
        !data_plane::of(home).member_links().contains(place.shard().node())) {
      refuse(
          "the option 'snapshot_interval' needs shards that are all members of one job, and linked to each "
          "other");
    }
  }
}

future<void> await_first_snapshot(node& home, const proto::Service& service) {
  return find_guard(home, service).then([&own = *home.share()](const guard_actor& guard) {
    return call_async(own, guard, message<proto::AwaitFirstSnapshot>{});
  });
}

future<void> guard_ended(node& home, const proto::Service& service) {
  return find_guard(home, service).then([&own = *home.share()](const guard_actor& guard) {
    return await_end_async(own, guard);
  });
}

}  // namespace troupe
