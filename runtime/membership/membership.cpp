#include <troupe/messages/text/spelling.hpp>
#include <troupe/runtime/links/link_table.hpp>
#include <troupe/runtime/membership/host_list.hpp>
#include <troupe/runtime/membership/membership.hpp>
#include <troupe/runtime/membership/name_book.hpp>
#include <troupe/runtime/membership/roster.hpp>
#include <troupe/runtime/node/node_core.hpp>
#include <troupe/runtime/os/descriptor_limit.hpp>

namespace troupe {
namespace {

/// While the job has not formed and nobody comes, the log says who is missing.
constexpr duration reminder_interval = std::chrono::seconds{30};

class membership_state {
public:
  using interface = membership_actor;
  static constexpr const char* name = "membership";

  explicit membership_state(actor_context& self)
      : self_{self},
        head_{core().job().self().node()},
        roster_{core().job().settings().size, head_},
        hosts_{core().job().settings().hosts, core().job().settings().size, core().job().self()} {
    note_missing();
  }

  interface::behavior_type make_behavior() {
    return {[this](const message<proto::Join>& request) {
              join(request.body);
              return later<proto::Roster>;
            },
            [this](const message<proto::Reserve>& request) {
              reserve(request.body, respond_later<proto::Reserved>(self_));
              return later<proto::Reserved>;
            },
            [this](const message<proto::Departure>& report) {
              depart(report.body);
              note_missing();
            },
            [this](const message<proto::Gather>& request) {
              roster_.gather(request.body, respond_later<proto::Gathered>(self_));
              return later<proto::Gathered>;
            },
            [this](const message<proto::Publish>& entry) -> answer<> {
              const result<void> published = names_.publish(entry.body);
              if (published && entry.body.outlives_owner()) {
                watch_named_actor(entry.body);
              }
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

  void watch_named_actor(const proto::Publish& entry) {
    detail::await_end(self_, detail::handle_at(self_, entry.address(), {}))
        .then_result(self_,
                     [this, entry](const result<void>& outcome) { names_.actor_ended(entry, outcome); });
  }

  void learn_size(int size) {
    roster_.resize(size);
    core().job().set_size(size);
    if (const std::string warning = allow_links(size); !warning.empty()) {
      core().log(log_level::warning, warning, "membership");
    }
  }

  void join(const proto::Join& request) {
    if (hosts_.hand_over(request.size())) {
      learn_size(request.size());
    }
    core().log(log_level::info, to_string(request.member()) + " has come");
    roster_.join(request, respond_later<proto::Roster>(self_));
    note_missing();
    remind();
  }

  void note_missing() {
    core().job().set_awaited(
        {roster_.is_formed() ? std::vector<int>{} : roster_.missing(), hosts_.missing()});
  }

  void remind() {
    stop_reminding_();
    const auto& missing = core().job().awaited();
    if (missing.hosts == 0 && missing.ranks.empty()) {
      return;
    }
    stop_reminding_ = self_.heartbeat(reminder_interval, [this, &missing] {
      if (missing.hosts > 0 || !missing.ranks.empty()) {
        core().log(log_level::warning,
                   "the job still waits for " +
                       (missing.hosts > 0 ? counted(missing.hosts, "more host") : name_ranks(missing.ranks)));
        remind();
      }
    });
  }

  void reserve(const proto::Reserve& request, const responder<proto::Reserved>& respond) {
    core().log(log_level::info,
               fmt::format("{} has come, with {} processes", to_string(request.launcher()), request.ranks()));
    hosts_.reserve(request, respond, std::bind_front(&membership_state::learn_size, this));
    roster_.allow(hosts_.ranks());
    note_missing();
    remind();
  }

  /// Nobody else would report the processes that it has not started, or that have not joined.
  void on_launcher_gone(const proto::Member& launcher) {
    const host_list::rank_range own = hosts_.remove(launcher.node());
    for (const int rank : own.first < own.end ? roster_.missing() : std::vector<int>{}) {
      if (rank >= own.first && rank < own.end) {
        proto::Departure report;
        report.set_reporter(head_);
        report.mutable_member()->set_rank(rank);
        report.mutable_member()->set_host(launcher.host());
        report.set_reason("its launcher has gone");
        depart(std::move(report));
      }
    }
  }

  void depart(proto::Departure report) {
    if (report.member().rank() == launcher_rank) {
      on_launcher_gone(report.member());
      return;
    }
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
      send(self_, agent_on(self_, node), message<proto::Departure>{*departure});
    };
    tell(head_);
    for (const auto& [node, route] : core().links().member_links()) {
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
  host_list hosts_;
  name_book names_;
  std::function<void()> stop_reminding_ = [] {};
};

}  // namespace

membership_actor membership_of(node& home) {
  return service_on<membership_actor>(home, job_view::of(home).head(), membership_state::name);
}

void spawn_membership(node& head) {
  start_service<membership_state>(head);
}

}  // namespace troupe
