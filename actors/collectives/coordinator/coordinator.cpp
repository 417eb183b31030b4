#include <troupe/actors/collectives/coordinator/coordinator.hpp>
#include <troupe/actors/collectives/transport/group_engine.hpp>
#include <troupe/messages/schemas/failure.hpp>
#include <troupe/runtime/membership/member.hpp>
#include <troupe/runtime/membership/services.hpp>

#include <map>

namespace troupe {
namespace {

/// How long a member has to say where it is.
constexpr duration inquiry_limit = std::chrono::seconds{1};

/// The search for those who hold up a call.
struct inquiry {
  proto::Stalled report;
  std::vector<deferred<>> askers;
  std::size_t unanswered = 0;
  std::vector<int> absent;  // Ranks in the group.
  std::vector<int> silent;
  bool moving = false;

  [[nodiscard]] error verdict(const std::vector<int>& job_ranks) const {
    std::vector<std::string> findings;
    const auto find = [&](std::vector<int> ranks, std::string_view of_one, std::string_view of_many) {
      std::ranges::transform(ranks, ranks.begin(), [&](int rank) { return job_ranks[rank]; });
      std::ranges::sort(ranks);
      ranks.erase(std::ranges::unique(ranks).begin(), ranks.end());
      if (!ranks.empty()) {
        findings.push_back(fmt::format("{} {}", name_ranks(ranks), ranks.size() == 1 ? of_one : of_many));
      }
    };
    find(absent, "has not called it", "have not called it");
    find(silent, "does not answer", "do not answer");
    if (findings.empty()) {
      findings.emplace_back("all ranks have called it by now");
    }
    return make_error(errc::timed_out, "call {}, {}, has been stuck for {:g} s: {}",
                      report.position().calls(), report.call(), report.seconds(),
                      fmt::join(findings, ", and "));
  }
};

class coordinator_state {
public:
  using interface = coordinator_actor;
  static constexpr const char* name = "coordinator";

  /// Completes `formed` with its own addresses.
  coordinator_state(actor_context& self, proto::GroupFormed& formed)
      : self_{self}, next_{job_ranks_of(formed)} {
    *formed.mutable_coordinator() = address_of(self, own_handle<interface>(self));
    if (formed.participants_size() > 1 &&
        std::ranges::any_of(formed.participants(), &proto::Participant::star)) {
      if (std::ranges::count(job_ranks_of(formed), self.node().rank()) > 0) {
        refuse("the job's head is the hub of a star, and cannot be a member of it too");
      }
      hub_ = group_engine::open(self);
      formed.set_hub_box(hub_->box());
      hub_->start(formed, formed.participants_size(), std::nullopt,
                  {.gave_up = [this, post = self.mailbox()](const error& cause) {
                    post([this, cause] { break_group(cause.during("the hub")); });
                  }});
    }
    formed_ = formed;
    for (int rank = 0; rank < formed_.participants_size(); ++rank) {
      members_.emplace(rank, handle_at<group_member_actor>(self, formed_.participants(rank).actor()));
      await_end_async(self, members_.at(rank))
          .then(
              self, [this, rank] { on_lost(rank, absence_of(rank)); },
              [this, rank](const error& cause) { on_lost(rank, cause); });
    }
  }

  ~coordinator_state() {
    if (hub_) {
      hub_->fail({errc::invalid_state, "the group has ended"});
    }
  }

  coordinator_state(const coordinator_state&) = delete;
  coordinator_state& operator=(const coordinator_state&) = delete;

  interface::behavior_type make_behavior() {
    return {[this](const message<proto::Stalled>& report) {
              inquire(report.body, deferred<>{self_});
              return later<>;
            },
            [this](const message<proto::BreakGroup>& report) {
              break_group(from_proto(report.body.cause()).during(who(report.body.rank()) + " gave up"));
            },
            [this](message<proto::LeaveGroup>& notice) { on_left(std::move(notice)); },
            [this](const message<proto::JoinGroup>& request) {
              regroup(request.body, respond_later<proto::GroupFormed>(self_));
              return later<proto::GroupFormed>;
            }};
  }

private:
  [[nodiscard]] std::string who(int rank) const { return to_string(formed_.participants(rank).member()); }

  [[nodiscard]] error absence_of(int rank) const {
    return {errc::lost_peer, who(rank) + " has left the group"};
  }

  template <class Notice>
  void tell_all(const message<Notice>& notice) {
    for (const auto& [rank, member] : members_) {
      send(self_, member, notice);
    }
  }

  void break_group(const error& cause) {
    if (std::exchange(broken_, true)) {
      return;
    }
    if (hub_) {
      hub_->fail(cause);
    }
    message<proto::BreakGroup> notice;
    *notice.body.mutable_cause() = to_proto(cause);
    tell_all(notice);
  }

  void on_left(message<proto::LeaveGroup> notice) {
    const int rank = notice.body.rank();
    *notice.body.mutable_cause() = to_proto(absence_of(rank));
    members_.erase(rank);
    next_.stop_awaiting(rank);
    if (!broken_) {
      if (hub_) {
        hub_->on_left(notice.body);
      }
      tell_all(notice);
    }
    form_next();
  }

  /// Its actor has ended. If the member has said that it leaves, that is no news.
  void on_lost(int rank, const error& cause) {
    if (members_.erase(rank) > 0) {
      break_group(cause);
      next_.remove(rank);
      form_next();
    }
  }

  void inquire(const proto::Stalled& report, const deferred<>& asker) {
    if (broken_) {
      asker.reply();
      return;
    }
    inquiry_.askers.push_back(asker);
    if (inquiry_.askers.size() > 1) {
      return;
    }
    inquiry_ = {.report = report, .askers = {asker}};
    for (const int rank : ranks_in_queue(report.position().queue(), formed_.participants_size())) {
      if (const auto member = members_.find(rank); member != members_.end()) {
        ++inquiry_.unanswered;
        call_async(self_, member->second, message<proto::QueuePosition>{report.position()})
            .within(inquiry_limit)
            .then(
                self_,
                [this, rank](const message<proto::QueuePosition>& reached) {
                  inquiry_.moving = inquiry_.moving || reached.body.moving();
                  on_heard(rank, reached.body.calls() < inquiry_.report.position().calls() ? &inquiry_.absent
                                                                                           : nullptr);
                },
                [this, rank](const error&) { on_heard(rank, &inquiry_.silent); });
      }
    }
  }

  void on_heard(int rank, std::vector<int>* culprits) {
    if (culprits != nullptr) {
      culprits->push_back(rank);
    }
    if (--inquiry_.unanswered > 0) {
      return;
    }
    if (!inquiry_.moving || !inquiry_.silent.empty()) {
      break_group(inquiry_.verdict(next_.job_ranks()));
    }
    std::ranges::for_each(std::exchange(inquiry_.askers, {}), [](const deferred<>& asker) { asker.reply(); });
    for (const int frozen : inquiry_.silent) {  // The next generation need not wait for them again.
      next_.stop_awaiting(frozen);
    }
    form_next();
  }

  void regroup(const proto::JoinGroup& request, const responder<proto::GroupFormed>& respond) {
    if (!next_.awaits(request.position())) {
      respond(error{errc::invalid_state, "this rank came too late, and was left out"});
      return;
    }
    next_.add(request.position(), request.participant(), respond);
    self_.after(duration{request.timeout_nanoseconds()}, [this] {
      next_.stop_awaiting_all();
      form_next();
    });
    form_next();
  }

  void form_next() {
    if (next_.is_complete()) {
      found_group(self_, next_, formed_.generation() + 1);
    }
    if (members_.empty()) {
      self_.quit();
    }
  }

  actor_context& self_;
  proto::GroupFormed formed_;
  std::map<int, group_member_actor> members_;  // Those that are still there, by rank in the group.
  std::shared_ptr<group_engine> hub_;
  bool broken_ = false;
  inquiry inquiry_;
  pending_group next_;
};

}  // namespace

std::vector<int> job_ranks_of(const proto::GroupFormed& formed) {
  std::vector<int> ranks;
  for (const proto::Participant& participant : formed.participants()) {
    ranks.push_back(participant.member().rank());
  }
  return ranks;
}

proto::GroupFormed start_coordinator(node& head, proto::GroupFormed formed) {
  spawn<coordinator_state>(head, formed);
  return formed;
}

void found_group(node& head, pending_group& called, std::int64_t generation) {
  proto::GroupFormed formed = called.formed();
  formed.set_generation(generation);
  called.dismiss(detail::attempt([&] { return start_coordinator(head, formed); }));
}

}  // namespace troupe
