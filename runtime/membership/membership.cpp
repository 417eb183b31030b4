#include <troupe/runtime/links/link_table.hpp>
#include <troupe/runtime/membership/membership.hpp>
#include <troupe/runtime/membership/name_book.hpp>
#include <troupe/runtime/membership/roster.hpp>
#include <troupe/runtime/messaging/addresses.hpp>

namespace troupe {
namespace {

class membership_state {
public:
  using interface = membership_actor;
  static constexpr const char* name = "membership";

  membership_state(actor_context& self, int size)
      : self_{self}, head_{core().self().node()}, roster_{size, head_} {}

  interface::behavior_type make_behavior() {
    return {[this](const message<proto::Join>& request) {
              roster_.join(request.body, respond_later<proto::Roster>(self_));
              return later<proto::Roster>;
            },
            [this](const message<proto::Reserve>& request) {
              message<proto::Reserved> reserved;
              reserved.body.set_first(roster_.reserve(request.body.ranks()));
              return reserved;
            },
            [this](const message<proto::Departure>& report) { depart(report.body); },
            [this](const message<proto::Gather>& request) {
              roster_.gather(request.body, respond_later<proto::Gathered>(self_));
              return later<proto::Gathered>;
            },
            [this](const message<proto::Publish>& entry) -> answer<> {
              const result<void> published = names_.publish(entry.body);
              return published ? answer<>{} : reject(published.failure());
            },
            [this](const message<proto::Lookup>& request) -> answer<proto::Publish> {
              if (const result<void> giver =
                      request.body.has_rank() ? roster_.check_present(request.body.rank()) : result<void>{};
                  !giver) {
                return reject(giver.failure());
              }
              names_.look_up(request.body, respond_later<proto::Publish>(self_));
              return later<proto::Publish>;
            },
            [this](const message<proto::Recovered>& notice) { roster_.recovered(notice.body.rank()); },
            [this](const message<proto::ListDepartures>&) {
              message<proto::Departures> all;
              all.body.mutable_departures()->Add(roster_.departures().begin(), roster_.departures().end());
              return all;
            }};
  }

private:
  node_core& core() { return node_core::of(self_); }

  void depart(proto::Departure report) {
    if (const link* route = core().links().link_to(report.reporter());
        route != nullptr && route->peer().rank() == launcher_rank) {
      report.set_reporter(head_);  // The word of any launcher counts.
    }
    report = roster_.arbitrate(std::move(report), self_.node().now(), core().links().failure_timeout());
    const bool was_formed = roster_.is_formed();  // Else the members find it in the roster.
    const std::optional<proto::Departure> departure = roster_.depart(report);
    if (!departure) {
      return;
    }
    names_.owner_gone(departure->member(), describe(*departure));
    if (departure->left()) {  // It says goodbye to everyone itself.
      return;
    }
    const auto tell = [&](std::uint64_t node) {
      send(self_, handle_at<agent_actor>(self_, {node, router::agent_number}, "agent"),
           message<proto::Departure>{*departure});
    };
    tell(head_);
    for (const auto& [node, route] : core().links().open_links()) {
      if (route->peer().rank() == launcher_rank) {  // Of a host that has joined.
        tell(node);
      }
    }
    for (const auto& [rank, member] : roster_.members()) {
      if (was_formed && member.node() != head_) {
        tell(member.node());
      }
    }
  }

  actor_context& self_;
  std::uint64_t head_;
  roster roster_;
  name_book names_;
};

}  // namespace

membership_actor membership_of(node& home) {
  return handle_at<membership_actor>(home, {node_core::of(home).head(), router::membership_number},
                                     membership_state::name);
}

void spawn_membership(node& head, int size) {
  node_core::of(head).messaging().spawn(detail::recipe_for<membership_state>(size),
                                        router::membership_number);
}

}  // namespace troupe
