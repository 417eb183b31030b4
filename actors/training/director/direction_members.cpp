// Members coming and going. direction.cpp has the generations that follow from it.

#include <troupe/actors/recovery/head_actors.hpp>
#include <troupe/actors/training/director/direction.hpp>
#include <troupe/actors/training/trainer/trainer.hpp>
#include <troupe/messages/schemas/failure.hpp>
#include <troupe/runtime/node/job_view.hpp>

#include <algorithm>
#include <chrono>

namespace troupe {
namespace {

/// How long a join or a leave waits for a fresh snapshot. A machine that is being taken away has little time.
constexpr duration hand_over_limit = std::chrono::seconds{2};

}  // namespace

direction::direction(actor_context& self)
    : self_{self},
      launcher_{launcher_hooks::of(self)},
      members_{self.node().size()},
      custodian_{self, [this](std::uint64_t node, const error& cause) { on_failure(node, cause, true); }} {
  const std::map<int, proto::Member> members = job_view::of(self_).members();
  for (int rank = 0; rank < self_.node().size(); ++rank) {
    if (const auto found = members.find(rank); found != members.end()) {
      awaited_.emplace(found->second.node(), rank);
      watch(found->second);
    } else {
      unrecovered_.push_back(rank);
      last_loss_ = job_view::of(self_).node_of_rank(rank).failure();
    }
  }
}

void direction::tell(proto::RunEvent::Kind kind, proto::RunEvent event) const {
  event.set_kind(kind);
  launcher_.on_event(event);
}

proto::RunEvent::Seat direction::seat_of(std::uint64_t node) {
  proto::RunEvent::Seat seat;
  *seat.mutable_member() = members_.entries().at(node).enrolment.member();
  seat.set_trains(members_.entries().at(node).trains());
  return seat;
}

void direction::watch(const proto::Member& member) {
  if (watched_.insert(member.node()).second) {
    watch_node(self_, member.node(), [this, member](const error& cause) { on_gone(member, cause); });
  }
}

error direction::why_dismissed() const {
  if (phase_ == phase::over && stopping_) {
    return *stopping_;
  }
  return {errc::cancelled, finished_ ? "the run has ended" : "this node has left the run"};
}

void direction::enrol(const proto::Enrol& request, const deferred<>& call) {
  const std::uint64_t node = request.member().node();
  const result<void> added =
      phase_ == phase::over || finished_ ? why_dismissed() : detail::attempt([&] { members_.add(request); });
  if (!added) {
    call.fail(added.failure());
    return;
  }
  calls_.emplace(node, open_calls{call});
  custodian_.add({request.member(), request.shard()});
  watch(request.member());
  await_end_async(self_, handle_at<shard_actor>(self_, request.shard()))
      .then(
          self_, [] {},
          [this, node](const error& cause) {
            if (calls_.contains(node)) {
              cause.code() == errc::lost_peer ? custodian_.expect_loss(cause) : on_failure(node, cause, true);
            }
          });
  if (phase_ != phase::gathering) {
    if (trained_) {
      proto::RunEvent event;
      *event.add_seats() = seat_of(node);
      tell(proto::RunEvent::JOINED, std::move(event));
    }
    hand_over();
    return;
  }
  awaited_.erase(node);
  if (const duration limit{request.timeout_nanoseconds()}; calls_.size() == 1) {
    cancel_timer_();
    cancel_timer_ = self_.heartbeat(limit, [this, limit] {
      if (!awaited_.empty()) {
        end(make_error(errc::timed_out,
                       "rank {} has neither started to train nor to host a shard within {:g} s",
                       awaited_.begin()->second, std::chrono::duration<double>{limit}.count()));
      }
    });
  }
  start_if_gathered();
}

void direction::start_if_gathered() {
  if (!awaited_.empty()) {
    return;
  }
  if (!members_.has_had_trainer()) {
    // A job that starts with none waits for those who join it.
    if (!launcher_.awaits_trainers && !(last_loss_ && expects_replacement())) {
      end(last_loss_ ? last_loss_->during("no trainer is left")
                     : error{errc::invalid_argument, "every member only hosts a shard, and none trains"});
    } else if (!launcher_.awaits_trainers) {
      cancel_timer_();
      cancel_timer_ = self_.after(replacement_poll, [this] { start_if_gathered(); });
    }
    return;
  }
  const auto misfits = detail::attempt([this] { return members_.settle(); });
  if (!misfits) {
    end(misfits.failure());
    return;
  }
  for (const auto& [node, cause] : misfits.value()) {
    dismiss(node, cause);
  }
  slices_ = plan().slices();
  if (plan().checkpoints()) {
    checkpoints_.emplace(self_, *members_.first());
  }
  recast();
}

void direction::hand_over() {
  if (phase_ != phase::running || finished_) {
    recast();
  } else if (!std::exchange(handing_over_, true)) {
    const proto::ActorAddress& first = members_.entries().at(cast_.trainers.front()).enrolment.trainer();
    send(self_, handle_at<trainer_actor>(self_, first), message<proto::Hurry>{});
    cancel_timer_ = self_.after(hand_over_limit, [this] { recast(); });
  }
}

void direction::leave(std::uint64_t node) {
  suspended_ = suspended_ || node == 0;
  run_members::entry* member = members_.find(node);
  if (phase_ == phase::over || (node != 0 && (member == nullptr || std::exchange(member->leaving, true)))) {
    return;
  }
  if (trained_) {
    hand_over();
  } else if (node == 0) {
    end(error{errc::cancelled, "the run was stopped before it started"});
  } else {
    dismiss(node, why_dismissed());  // It holds nothing that cannot be made again.
    if (phase_ != phase::gathering) {
      recast();
    }
  }
}

void direction::on_gone(const proto::Member& member, const error& cause) {
  watched_.erase(member.node());
  const run_members::entry* lost = members_.find(member.node());
  const bool was_awaited = awaited_.erase(member.node()) > 0;
  if (lost == nullptr && !was_awaited) {  // It had handed its part over, or never had one.
    if (!stopping_ && (phase_ != phase::over || left_.contains(member.node()))) {
      recover(member.rank());
    }
    return;
  }
  if (phase_ == phase::over) {
    return;
  }
  last_loss_ = lost != nullptr ? members_.blame(*lost, cause) : cause;
  assignment_.set_watched(true);
  lost_at_ = self_.node().now();
  calm_snapshots_ = 0;
  unrecovered_.push_back(member.rank());
  if (lost != nullptr) {
    dismiss(member.node(), cause);
  }
  phase_ == phase::gathering ? start_if_gathered() : recast();
}

void direction::on_failure(std::uint64_t node, const error& cause, bool as_shard) {
  // A newcomer that lacks the device, or does not see the checkpoints, must not end what runs without it.
  const run_members::entry* member = members_.find(node);
  if (member != nullptr && trained_ &&
      (!member->proven || (as_shard && !member->has_held_shard && member->rank() >= self_.node().size()))) {
    last_loss_ = cause;
    dismiss(node, cause);
    recast();
  } else {
    end(cause);
  }
}

void direction::end_part(const proto::EndTraining& notice) {
  const auto found = calls_.find(notice.node());
  if (found == calls_.end()) {
    return;
  }
  if (notice.has_cause() && !finished_) {
    const error cause = from_proto(notice.cause());
    const run_members::entry& member = members_.entries().at(notice.node());
    if (notice.at_once()) {
      end(cause);
    } else if (trained_ && (suspended_ || member.leaving)) {
      // The signal has hurt its loop, as when that loses its loader's workers. No fresh snapshot will come.
      handing_over_ ? recast() : void();
    } else if (checkpoints_ && phase_ == phase::running && member.proven) {
      end_after_save(cause, notice.steps(), notice.node() == cast_.trainers.front());
    } else if (checkpoints_ && phase_ == phase::building && trained_ && member.proven) {
      stopping_ =
          stopping_.value_or(cause);  // The generation that is being built makes the save that is owed.
    } else {
      on_failure(notice.node(), cause, false);
    }
    return;
  }
  found->second.ended = true;
  last_first_ = members_.entries().at(notice.node()).rank() == last_first_ ? -1 : last_first_;
  if (!has_readers()) {
    end({});
  }
}

/// The first trainer has started every save that another has got past. If it fails, it knows best.
void direction::end_after_save(const error& cause, std::int64_t steps, bool is_first_trainer) {
  stopping_ = stopping_.value_or(cause);
  const std::int64_t due = checkpoints_.value().last_due(steps);
  const bool has_failed = cause.code() != errc::cancelled && cause.code() != errc::exception;
  awaited_save_ = is_first_trainer && has_failed ? due : std::max(due, awaited_save_.value_or(0));
  end_if_saved();
}

void direction::end_if_saved() {
  if (awaited_save_ && *awaited_save_ <= saves_over_until_) {
    end(error{stopping_.value()});
  }
}

bool direction::has_readers() {
  return !plan().catalog().tables().empty() &&
         std::ranges::any_of(members_.entries(), [this](const auto& entry) {
           return entry.second.trains() && !calls_.at(entry.first).ended;
         });
}

void direction::dismiss(std::uint64_t node, const result<void>& outcome) {
  if (members_.entries().at(node).leaving) {
    proto::RunEvent event;
    *event.add_seats() = seat_of(node);
    if (outcome || outcome.failure().code() == errc::cancelled) {
      left_.insert(node);
      tell(proto::RunEvent::LEFT, std::move(event));
    }
  }
  members_.remove(node);
  custodian_.remove(node);
  const open_calls open = std::move(calls_.extract(node).mapped());
  outcome ? open.enrolment.reply() : open.enrolment.fail(outcome.failure());
  const error cause = outcome ? why_dismissed() : outcome.failure();
  if (open.resume) {
    open.resume->second.fail(cause);
  }
  if (open.finish) {
    open.finish->fail(cause);
  }
}

void direction::end(const result<void>& outcome) {
  if (std::exchange(phase_, phase::over) == phase::over) {
    return;
  }
  cancel_timer_();
  custodian_.abandon();
  checkpoints_.reset();
  state_.clear();
  proto::RunEvent event;
  if (!outcome) {
    stopping_ = outcome.failure();
    *event.mutable_failure() = to_proto(outcome.failure());
  }
  if (finished_) {
    recover_ranks();
  }
  tell(proto::RunEvent::ENDED, std::move(event));
  while (!calls_.empty()) {
    dismiss(calls_.begin()->first, finished_ ? result<void>{} : outcome);
  }
}

void direction::recover(int rank) {
  if (rank !=
      last_first_) {  // Nobody takes over what that one does after the loop, such as saving the result.
    self_.node().recovered(rank);
  }
}

void direction::recover_ranks() {
  std::ranges::for_each(std::exchange(unrecovered_, {}), [this](int rank) { recover(rank); });
}

}  // namespace troupe
