#include <troupe/actors/recovery/controller.hpp>
#include <troupe/actors/recovery/head_actors.hpp>
#include <troupe/actors/recovery/service_controller.hpp>
#include <troupe/runtime/links/data_plane.hpp>
#include <troupe/runtime/membership/head_calls.hpp>

#include <algorithm>

namespace troupe {
namespace {

constexpr const char* controller_offer = "troupe/service";
constexpr const char* vacancy_offer = "troupe/vacancy";

class service_state {
public:
  using interface = service_controller;
  static constexpr const char* name = "the parameter service";

  service_state(actor_context& self, const proto::Service& service)
      : self_{self},
        control_{self,
                 {[&self](std::uint64_t, const error& cause) { self.quit(cause); }, [this] { improve(); }}} {
    std::ranges::for_each(service.places(), [this](const auto& place) {
      add(member_at(place.shard(), place.rank()), place.shard());
    });
    control_.adopt(service);
    bool is_inherited = false;
    for (const auto& [node, note] : recollections(self_, controller_offer)) {
      proto::ServiceShards shards;
      shards.ParseFromString(note);
      const auto own = shards.by_service().find(service.generation().service());
      is_inherited = is_inherited || own != shards.by_service().end();
      if (own != shards.by_service().end() && std::ranges::count(nodes_, node) == 0) {
        add(member_at(own->second, std::nullopt), own->second);
      }
    }
    if (is_inherited) {
      control_.inherit();
      change();
    }
  }

  interface::behavior_type make_behavior() {
    return {[this](const message<proto::Replace>& in) {
      add(in.body.member(), in.body.shard());
      change();
      return message<proto::Service>{control_.service()};
    }};
  }

private:
  [[nodiscard]] proto::Member member_at(const proto::ActorAddress& shard, std::optional<int> rank) const {
    const link* route = data_plane::of(self_).link_to(shard.node());
    proto::Member who = route != nullptr ? route->peer() : job_view::of(self_).self();
    who.set_node(shard.node());  // If it is lost already, watching it says so.
    who.set_rank(rank.value_or(who.rank()));
    return who;
  }

  void add(const proto::Member& who, const proto::ActorAddress& shard) {
    control_.add(who, shard);
    nodes_.push_back(who.node());
    watch_node(self_, who.node(), [this, who](const error& cause) {
      std::erase(nodes_, who.node());
      control_.remove(who.node());
      lost_.push_back(who);
      last_loss_ = cause;
      change();
    });
  }

  void improve() {
    if (!is_changing_ && control_.can_improve({})) {
      change();
    }
  }

  void change() {
    is_changing_ = true;
    control_.halt([this] {
      if (!control_.found().is_whole()) {
        self_.quit(
            last_loss_.value_or(generation_over()).during("every copy of a part of the parameters is gone"));
        return;
      }
      const bool has_guests =
          std::ranges::any_of(control_.reports(), [](const auto& one) { return one.second.has_guests(); });
      std::vector<candidate> candidates;
      for (const std::uint64_t node : nodes_) {
        if (!has_guests || control_.has_place(node)) {
          candidates.push_back(control_.as_candidate(node, false));
        }
      }
      control_.aim_at(std::move(candidates));
      const proto::Resume order = merged_seats();
      control_.resume(order, {}, [this, order] {
        is_changing_ = false;
        for (const proto::Member& who : std::exchange(lost_, {})) {
          // Nobody makes the pushes of a trainer that was lost with the shard.
          if (std::ranges::count(order.seats(), who.node(), &proto::Seat::node) == 0) {
            self_.node().recovered(who.rank());
          }
        }
        improve();
      });
    });
  }

  [[nodiscard]] proto::Resume merged_seats() const {
    proto::Resume order;
    for (const auto& [node, report] : control_.reports()) {
      for (const proto::Seat& seat : report.seats()) {
        proto::Seat& merged =
            seat.trainer() < order.seats_size() ? *order.mutable_seats(seat.trainer()) : *order.add_seats();
        const auto news = [](const proto::Seat& one) {
          return std::tuple{one.last_number(), one.has_left(), one.node()};
        };
        merged = news(seat) >= news(merged) ? seat : merged;
      }
    }
    return order;
  }

  actor_context& self_;
  controller control_;
  std::vector<std::uint64_t> nodes_;
  std::vector<proto::Member> lost_;  // And not yet made up for.
  std::optional<error> last_loss_;
  bool is_changing_ = false;
};

struct service_list {
  std::map<std::uint64_t, service_controller> by_id;
  std::map<int, service_controller> by_rank;  // Of its shards.
};
const node_local<service_list> services;
const node_local<proto::ServiceShards> own_shards;

}  // namespace

void offer_service_controllers(node& head) {
  offer_actor(head, controller_offer, [](node& home, const std::string& arguments) {
    proto::Service service;
    service.ParseFromString(arguments);
    service_controller& found = services.on(home).by_id[service.generation().service()];
    if (!found) {
      found = spawn<service_state>(home, service);
      std::ranges::for_each(service.places(),
                            [&](const auto& place) { services.on(home).by_rank[place.rank()] = found; });
    }
    return address_of(home, found);
  });
  offer_actor(head, vacancy_offer, [](node& home, const std::string& rank) {
    const auto found = services.on(home).by_rank.find(std::stoi(rank));
    return found != services.on(home).by_rank.end() ? address_of(home, found->second) : proto::ActorAddress{};
  });
}

future<void> follow_controller(actor_context& self, const proto::Service& service,
                               const proto::ActorAddress& shard) {
  node& home = *self.node().share();
  const std::uint64_t id = service.generation().service();
  proto::ServiceShards& own = own_shards.on(home);
  (*own.mutable_by_service())[id] = shard;
  tell_new_heads(home, controller_offer, [&own] { return own.SerializeAsString(); });
  const auto forget = [&home, id] {
    if (!home.has_left()) {
      own_shards.on(home).mutable_by_service()->erase(id);
    }
  };
  self.at_end(forget);
  const auto await_end_on_head = [&home, id, arguments = service.SerializeAsString()] {
    if (!own_shards.on(home).by_service().contains(id)) {
      return ready_future();
    }
    return find_on_head<service_controller>(home, controller_offer, arguments)
        .then([&home](const service_controller& found) { return await_end_async(home, found); });
  };
  return across_heads(home, await_end_on_head).then_result([forget](const result<void>& outcome) {
    forget();
    outcome.value();
  });
}

future<std::optional<proto::Service>> take_lost_place(node& given_home, const proto::ActorAddress& shard) {
  using found = std::optional<proto::Service>;
  node& home = *given_home.share();
  message<proto::Replace> offer;
  *offer.body.mutable_member() = job_view::of(home).self();
  *offer.body.mutable_shard() = shard;
  const auto take = [&home, offer](const proto::ActorAddress& address) {
    return address.node() == 0
               ? ready_future<found>(found{})
               : call_async(home, handle_at<service_controller>(home, address), offer)
                     .then([](const message<proto::Service>& service) { return found{service.body}; });
  };
  return across_heads(home, [&home, take] {
    return ask_for(home, job_view::of(home).head(), vacancy_offer, std::to_string(home.rank())).then(take);
  });
}

}  // namespace troupe
