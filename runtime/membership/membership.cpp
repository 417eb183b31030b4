#include <troupe/messages/text/spelling.hpp>
#include <troupe/runtime/links/link_table.hpp>
#include <troupe/runtime/membership/host_list.hpp>
#include <troupe/runtime/membership/job_record.hpp>
#include <troupe/runtime/membership/log_keeper.hpp>
#include <troupe/runtime/membership/membership.hpp>
#include <troupe/runtime/membership/name_book.hpp>
#include <troupe/runtime/membership/reunion.hpp>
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
        hosts_{core().job().settings().hosts, core().job().settings().size, core().job().self()},
        log_{self,
             {[this] { return describe_job(); }, [this] { tell_of_log(); },
              [this](const error& cause) { core().step_down(cause); }},
             {heritage().folders().begin(), heritage().folders().end()}} {
    if (core().job().settings().heritage) {
      inherit();
    }
    note_missing();
  }

  interface::behavior_type make_behavior() {
    return {
        [this](const message<proto::Join>& request) {
          const responder<proto::Roster> respond =
              log_.after_record(with_log(respond_later<proto::Roster>(self_)));
          request.body.has_recollection()
              ? take_back(request.body, respond)
              : reunion_.then([this, request, respond] { join(request.body, respond); });
          return later<proto::Roster>;
        },
        [this](const message<proto::Reserve>& request) {
          reserve(request.body, log_.after_record(respond_later<proto::Reserved>(self_)));
          return later<proto::Reserved>;
        },
        [this](const message<proto::Departure>& report) {
          depart(report.body);
          note_missing();
        },
        [this](const message<proto::Gather>& request) {
          roster_.gather(request.body, log_.after_record(respond_later<proto::Gathered>(self_)));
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
        [this](const message<proto::Recovered>& notice) {
          log_.note_change();
          roster_.recovered(notice.body.rank());
        },
        [this](const message<proto::ListDepartures>&) {
          message<proto::Departures> all;
          all.body.mutable_departures()->Add(roster_.departures().begin(), roster_.departures().end());
          return all;
        },
        [this](const message<proto::OpenLog>& request) {
          log_.open(request.body, deferred<>{self_});
          return later<>;
        },
        [this](const message<proto::CloseLog>& request) {
          log_.close(request.body.run(), deferred<>{self_});
          return later<>;
        },
        [this](const message<proto::AwaitRecords>&) {
          log_.after_record([call = deferred<>{self_}] { call.reply(); });
          return later<>;
        },
        [this](const message<proto::JobHasMoved>& notice) {
          if (const job_settings& job = core().job().settings();
              job.in_kubernetes && job.id == notice.body.job() && roster_.redirect(notice.body.address())) {
            core().stop_metrics();
            note_missing();
          }
        }};
  }

private:
  struct silence {
    time_point since;
    bool has_rank;
    bool is_heir;
  };

  node_core& core() { return node_core::of(self_); }

  const proto::JobRecord& heritage() {
    const auto& record = core().job().settings().heritage;
    return record ? *record : proto::JobRecord::default_instance();
  }

  proto::JobRecord describe_job() {
    proto::JobRecord record = outline_record(core());
    *record.mutable_hosts() = hosts_.describe();
    record.mutable_heirs()->Add(heirs_.begin(), heirs_.end());
    record.mutable_departures()->Add(roster_.departures().begin(), roster_.departures().end());
    std::ranges::for_each(launchers_, [&](const auto& entry) { *record.add_members() = entry.second; });
    std::ranges::for_each(roster_.members(), [&](const auto& entry) { add_member(record, entry.second); });
    return record;
  }

  void tell_of_log() {
    proto::LogPlace place;
    place.set_lineage(core().job().lineage());
    place.set_term(heritage().term());
    std::ranges::for_each(log_.folders(), [&](const auto& folder) { place.add_folders(folder.path()); });
    core().job().set_log(place);
    for (const auto& [node, route] : core().links().member_links()) {
      send(self_, agent_on(self_, node), message<proto::LogPlace>{place});
    }
  }

  responder<proto::Roster> with_log(responder<proto::Roster> respond) {
    return [this, respond = std::move(respond)](result<proto::Roster> all) {
      if (all) {
        *all.value().mutable_log() = core().job().log();
      }
      respond(std::move(all));
    };
  }

  void inherit() {
    const proto::JobRecord& record = heritage();
    roster_.restore(record);
    hosts_.restore(record.hosts());
    heirs_.insert(record.heirs().begin(), record.heirs().end());
    for (const proto::Member& member : record.members()) {
      if (member.rank() == launcher_rank) {
        launchers_.emplace(member.node(), member);
      }
    }
    reunion_ = reunion{record};
    tell_of_log();
  }

  void drop_absentees() {
    for (const proto::Member& member : heritage().members()) {
      if (reunion_.awaited().contains(member.node()) || core().links().link_to(member.node()) == nullptr) {
        proto::Departure report;
        report.set_reporter(head_);
        *report.mutable_member() = member;
        report.set_reason("it has not come to the job's new head");
        depart(std::move(report));
      }
    }
  }

  void take_back(const proto::Join& request, const responder<proto::Roster>& respond) {
    const std::uint64_t node = request.member().node();
    // Not sooner, since this head may have waited long for the record that gives it the role.
    if (!std::exchange(has_had_comeback_, true)) {
      self_.after(core().links().failure_timeout(), [this] { drop_absentees(); });
    }
    reunion_.arrive(node, request.recollection());
    reunion_.then([this, node, respond] {
      roster_.find(node) != nullptr || launchers_.contains(node)
          ? respond(roster_.snapshot())
          : respond(error{errc::lost_peer, "the job has dropped this node"});
    });
    end_reunion_if_complete();
  }

  void end_reunion_if_complete() {
    reunion_.end_if_complete([this](const std::map<std::uint64_t, proto::Recollection>& told) {
      for (const auto& [node, recollection] : told) {
        roster_.note_gatherings(recollection.barriers());
        for (const auto& [key, note] : recollection.notes()) {
          core().job().notes()[key][node] = note;
        }
      }
      for (const proto::Publish& entry : restore_names(names_, roster_, told)) {
        if (entry.outlives_owner() && !entry.has_ended()) {
          watch_named_actor(entry);
        }
      }
    });
  }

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

  void join(const proto::Join& request, const responder<proto::Roster>& respond) {
    log_.note_change();
    const std::uint64_t node = request.member().node();
    if (node != head_ && core().links().link_to(node) == nullptr) {  // It has gone while its request waited.
      return;
    }
    if (request.is_heir()) {
      heirs_.insert(node);
    }
    if (request.member().rank() == launcher_rank) {
      launchers_.emplace(node, request.member());
      respond(roster_.snapshot());
      return;
    }
    if (hosts_.hand_over(request.size())) {
      learn_size(request.size());
    }
    core().log(log_level::info, to_string(request.member()) + " has come");
    roster_.join(request, respond);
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
    log_.note_change();
    hosts_.reserve(request, respond, std::bind_front(&membership_state::learn_size, this));
    roster_.allow(hosts_.ranks());
    note_missing();
    remind();
  }

  /// Nobody else would report the processes that it has not started, or that have not joined.
  void on_launcher_gone(const proto::Member& launcher) {
    launchers_.erase(launcher.node());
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

  /// In a partition the larger side should go on. So a head that no longer hears a member waits a moment for
  /// the others that have fallen silent with it. If those are most, it lets an heir among them write first.
  duration delay_for(const proto::Departure& report) {
    if (!report.silent() || report.reporter() != head_) {
      return {};
    }
    const duration timeout = core().links().failure_timeout();
    const time_point now = self_.node().now();
    std::erase_if(silenced_, [&](const silence& one) { return now - one.since > timeout; });
    silenced_.push_back(
        {now, report.member().rank() != launcher_rank, heirs_.contains(report.member().node())});
    const auto silent = std::ranges::count_if(silenced_, &silence::has_rank);
    const auto heard = std::ssize(core().job().members());
    return silent > heard && std::ranges::any_of(silenced_, &silence::is_heir) ? timeout : timeout / 8;
  }

  void depart(proto::Departure report) {
    log_.note_change(delay_for(report));
    if (report.member().rank() == launcher_rank) {
      heirs_.erase(report.member().node());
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
    heirs_.erase(departure->member().node());
    reunion_.give_up_on(departure->member().node());
    log_.after_record([this, departure, was_formed] { announce(*departure, was_formed); });
    end_reunion_if_complete();
  }

  void announce(const proto::Departure& departure, bool was_formed) {
    names_.owner_gone(departure.member(), describe(departure));
    if (departure.left()) {  // It says goodbye to everyone itself.
      return;
    }
    const auto tell = [&](std::uint64_t node) {
      send(self_, agent_on(self_, node), message<proto::Departure>{departure});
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
  std::set<std::uint64_t> heirs_;
  std::map<std::uint64_t, proto::Member> launchers_;  // Those among the heirs.
  std::vector<silence> silenced_;
  log_keeper log_;
  reunion reunion_;
  bool has_had_comeback_ = false;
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
