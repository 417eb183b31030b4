// Members coming and going.

#include <troupe/actors/recovery/head_actors.hpp>
#include <troupe/actors/training/director/run_control.hpp>
#include <troupe/messages/schemas/failure.hpp>
#include <troupe/runtime/loop/environment.hpp>
#include <troupe/runtime/membership/folder_claim.hpp>
#include <troupe/runtime/membership/member.hpp>
#include <troupe/runtime/node/job_view.hpp>

#include <algorithm>
#include <chrono>

namespace troupe {
namespace {

/// How long a leave waits for a meeting. A machine that is being taken away has little time.
constexpr duration hand_over_limit = std::chrono::seconds{2};

}  // namespace

run_control::run_control(actor_context& self, int run)
    : self_{self},
      run_{std::to_string(run)},
      launcher_{launcher_hooks::of(self)},
      members_{self.node().size()},
      control_{self, {std::bind_front(&run_control::on_failure, this), [this] { reconsider(); }}} {}

void run_control::await_ranks(const std::set<std::uint64_t>& dismissed) {
  const std::map<int, proto::Member> members = job_view::of(self_).members();
  for (int rank = 0; rank < self_.node().size(); ++rank) {
    if (const auto found = members.find(rank); found != members.end()) {
      if (!dismissed.contains(found->second.node())) {
        awaited_.emplace(found->second.node(), rank);
      }
      watch(found->second);
    } else {
      unrecovered_.push_back(rank);
      last_loss_ = job_view::of(self_).node_of_rank(rank).failure();
      is_loss_new_ = true;
    }
  }
}

void run_control::tell(proto::RunEvent::Kind kind, proto::RunEvent event) const {
  event.set_kind(kind);
  launcher_.on_event(event);
}

void run_control::tell_of_start(std::int64_t steps, std::size_t trainers, bool is_inherited) {
  proto::RunEvent event;
  event.set_step(steps);
  event.set_trainers(static_cast<int>(trainers));
  event.set_slices(slices_);
  event.set_saves(plan().checkpoints());
  event.set_total_steps(total_steps());
  event.set_is_inherited(is_inherited);
  std::set<std::string> hosts;
  for (const bool trains : {false, true}) {
    for (const std::uint64_t node :
         members_.select([trains](const auto& one) { return one.trains() == trains; })) {
      *event.add_seats() = seat_of(node);
      hosts.insert(place_of(members_.find(node)->enrolment.member()));
    }
  }
  tell(proto::RunEvent::STARTED, std::move(event));

  static const node_local<bool> has_warned;
  if (hosts.size() > 1 && !plan().checkpoints() && job_view::of(self_).log().folders().empty() &&
      !environment_of(self_).process().simulated && !std::exchange(has_warned.on(self_), true)) {
    self_.node().log(log_level::warning,
                     fmt::format("the run has no folder for checkpoints, so it ends if host {} is lost",
                                 job_view::of(self_).self().host()));
  }
}

void run_control::open_folder() {
  proto::RunNote note;
  note.set_awaits_trainers(awaits_trainers() || plan().min_trainers() > 0);
  proto::JobRecord::Folder log;
  log.set_path(members_.first()->setup().folder());
  log.set_run(run_);
  log.set_note(note.SerializeAsString());
  checkpoints_.emplace(self_, *members_.first(), std::move(log));
  has_log_ = true;
}

/// Before any loop hears of the end, since its program may then move the folder or give it to another run.
void run_control::close_log(const std::function<void()>& go_on) {
  if (!has_log_) {
    go_on();
    return;
  }
  troupe::close_log(self_, run_).then_result(self_, [this, go_on](const result<void>&) {
    has_log_ = false;
    go_on();
  });
}

proto::RunEvent::Seat run_control::seat_of(std::uint64_t node) {
  proto::RunEvent::Seat seat;
  *seat.mutable_member() = members_.entries().at(node).enrolment.member();
  seat.set_trains(members_.entries().at(node).trains());
  return seat;
}

trainer_actor run_control::trainer_on(std::uint64_t node) {
  return handle_at<trainer_actor>(self_, members_.entries().at(node).enrolment.trainer());
}

shard_set::member run_control::shard_on(std::uint64_t node) {
  const run_members::entry& member = members_.entries().at(node);
  return {handle_at<shard_actor>(self_, member.enrolment.shard()), node,
          fmt::format("rank {}", member.rank())};
}

void run_control::watch(const proto::Member& member) {
  if (watched_.insert(member.node()).second) {
    watch_node(self_, member.node(), [this, member](const error& cause) { on_gone(member, cause); });
  }
}

error run_control::why_dismissed() const {
  if (phase_ == phase::over && stop_) {
    return stop_->cause;
  }
  return {errc::cancelled, stage_ == stage::finished ? "the run has ended" : "this node has left the run"};
}

void run_control::admit(const proto::Enrol& request, const deferred<>& call) {
  const std::uint64_t node = request.member().node();
  calls_.emplace(node,
                 open_calls{.enrolment = call, .is_told_to_wait = request.standing().is_told_to_wait()});
  members_.entries().at(node).is_ready = expected_.erase(node) > 0;
  not_late_.insert(request.not_late().begin(), request.not_late().end());
  control_.add(request.member(), request.shard());
  watch(request.member());
  await_end_async(self_, shard_on(node).actor)
      .then(
          self_, [] {},
          [this, node](const error& cause) {
            const auto give_up = [this, node, cause] {
              if (calls_.contains(node) && phase_ != phase::over) {
                on_failure(node, cause);
              }
            };
            cause.code() == errc::lost_peer ? control_.after_grace(give_up) : give_up();
          });
}

void run_control::enrol(const proto::Enrol& request, const deferred<>& call) {
  const std::uint64_t node = request.member().node();
  if (stage_ == stage::finished) {
    const result<void> fits = detail::attempt([&] { members_.check(request); });
    fits ? call.reply() : call.fail(fits.failure());
    return;
  }
  if (phase_ == phase::over) {
    close_log([this, call] { call.fail(why_dismissed()); });
    return;
  }
  if (const result<void> added = detail::attempt([&] { members_.add(request); }); !added) {
    call.fail(added.failure());
    return;
  }
  admit(request, call);
  if (phase_ != phase::gathering) {
    if (stage_ == stage::training) {
      proto::RunEvent event;
      *event.add_seats() = seat_of(node);
      tell(proto::RunEvent::JOINED, std::move(event));
    }
    vet(node);
    reconsider();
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

/// A newcomer that lacks the device, or does not see the checkpoints, must not end what runs without it.
/// Opening a GPU also takes seconds, for which nobody should wait.
void run_control::vet(std::uint64_t node) {
  run_members::entry& member = members_.entries().at(node);
  member.is_vetted = false;
  message<proto::Vet> request;
  *request.body.mutable_service()->mutable_catalog() = plan().catalog();
  members_.name_devices(*request.body.mutable_service());
  request.body.set_stands_in(member.trains() && members_.trainers_stand_in());
  // Before the start the folder may not be open, and loading checks who sees it.
  const bool may_save = checkpoints_ && stage_ != stage::unstarted && !request.body.stands_in();
  when_all(call_async(self_, shard_on(node).actor, std::move(request), no_time_limit),
           may_save ? checkpoints_->check_seen_by(shard_on(node)) : ready_future())
      .then_result(self_, [this, node, may_save](const result<void>& outcome) {
        run_members::entry* vetted = members_.find(node);
        if (vetted == nullptr || phase_ == phase::over ||
            (!outcome && outcome.failure().code() == errc::lost_peer)) {
          return;
        }
        if (!outcome) {
          drop(node, outcome.failure());
          return;
        }
        vetted->is_vetted = true;
        vetted->sees_folder = may_save;
        reconsider();
      });
}

void run_control::start_if_gathered() {
  if (!awaited_.empty()) {
    return;
  }
  cancel_timer_();
  if (!members_.has_had_trainer()) {
    // A job that starts with none waits for those who join it.
    if (!awaits_trainers() && !(last_loss_ && expects_replacement())) {
      end(last_loss_ ? last_loss_->during("no trainer is left")
                     : error{errc::invalid_argument, "every member only hosts a shard, and none trains"});
    } else if (!awaits_trainers()) {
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
    open_folder();
  }
  std::ranges::for_each(members_.select(std::bind_front(&run_members::is_extra, &members_)),
                        std::bind_front(&run_control::vet, this));
  change();
}

void run_control::note(const proto::Ready& notice) {
  if (run_members::entry* member = members_.find(notice.node())) {
    member->is_ready = true;
    reconsider();
  }
}

void run_control::note(const proto::AtSlice& notice) {
  if (run_members::entry* member = members_.find(notice.node())) {
    members_.move_on(
        *member, notice.slice() < 0 ? std::nullopt : std::optional{std::pair{notice.step(), notice.slice()}});
  }
}

void run_control::note(const proto::FirstStepApplied& /*notice*/) {
  if (const auto event = std::exchange(resumed_, std::nullopt)) {
    tell(proto::RunEvent::RESUMED, *event);
  }
}

void run_control::leave(std::uint64_t node) {
  run_members::entry* member = members_.find(node);
  if (phase_ == phase::over ||
      (node == 0 ? std::exchange(is_suspended_, true) : member == nullptr || !member->stays())) {
    return;
  }
  if (member != nullptr) {
    member->leaves = departure::asked;
  }
  if (stage_ == stage::unstarted) {  // It holds nothing that cannot be made again.
    node == 0 ? end(error{errc::cancelled, "the run was stopped before it started"})
              : drop(node, why_dismissed());
    return;
  }
  self_.after(hand_over_limit, [this, node] {
    if (run_members::entry* late = members_.find(node)) {
      late->leaves = std::max(late->leaves, departure::overdue);
    }
    if (stop_ && stop_->saves == stop::saving::at_meeting) {
      stop_->saves = stop::saving::now_or_at_meeting;
    }
    reconsider();
  });
  reconsider();
}

void run_control::on_gone(const proto::Member& member, const error& cause) {
  watched_.erase(member.node());
  const run_members::entry* lost = members_.find(member.node());
  const bool was_awaited = awaited_.erase(member.node()) > 0;
  if (lost == nullptr && !was_awaited) {  // It had handed its part over, or never had one.
    if (!stop_ && (phase_ != phase::over || left_.contains(member.node()))) {
      recover(member.rank());
    }
    return;
  }
  if (phase_ == phase::over) {
    return;
  }
  last_loss_ = lost != nullptr ? members_.blame(*lost, cause) : cause;
  is_loss_new_ = true;
  lost_at_ = self_.node().now();
  unrecovered_.push_back(member.rank());
  lost != nullptr ? drop(member.node(), cause) : start_if_gathered();
}

void run_control::drop(std::uint64_t node, const error& cause) {
  const bool was_needed = dismiss(node, cause);
  if (phase_ == phase::gathering) {
    start_if_gathered();
  } else if (stage_ == stage::finished && !has_readers()) {
    end({});
  } else {
    was_needed || phase_ == phase::busy ? change() : reconsider();
  }
}

void run_control::on_failure(std::uint64_t node, const error& cause) {
  const run_members::entry* member = members_.find(node);
  if (member != nullptr && (stage_ == stage::unstarted ? members_.is_extra(*member)
                                                       : member->part == role::waiting && member->trains())) {
    last_loss_ = cause;
    drop(node, cause);
  } else {
    end(cause);
  }
}

void run_control::end_part(const proto::EndTraining& notice) {
  run_members::entry* member = members_.find(notice.node());
  if (member == nullptr || phase_ == phase::over) {
    return;
  }
  if (!notice.has_cause() || stage_ == stage::finished) {
    calls_.at(notice.node()).has_ended = true;
    last_first_ = member->rank() == last_first_ ? -1 : last_first_;
    if (!has_readers()) {
      end({});
    }
    return;
  }
  const error cause = from_proto(notice.cause());
  if (notice.at_once() || stage_ == stage::unstarted) {
    end(cause);
  } else if (is_suspended_ || !member->stays()) {
    // The signal has hurt its loop, as when that loses its loader's workers.
    member->leaves = departure::forced;
    reconsider();
  } else if (member->part == role::waiting) {
    leave(notice.node());
  } else {
    stop_ = stop{stop_ ? stop_->cause : cause, stop::saving::never};
    if (!is_saving_) {
      end(error{stop_->cause});
    }
  }
}

bool run_control::has_readers() const {
  return loops_read_shards() && !members_
                                     .select([this](const run_members::entry& one) {
                                       return one.has_slices() &&
                                              !calls_.at(one.enrolment.member().node()).has_ended;
                                     })
                                     .empty();
}

bool run_control::dismiss(std::uint64_t node, const result<void>& outcome) {
  const run_members::entry& member = members_.entries().at(node);
  if (!member.stays() && (outcome || outcome.failure().code() == errc::cancelled)) {
    left_.insert(node);
    if (stage_ != stage::finished) {  // Else it may be on its way to the program's next run.
      proto::RunEvent event;
      *event.add_seats() = seat_of(node);
      tell(proto::RunEvent::LEFT, std::move(event));
    }
  }
  const bool had_slices = member.has_slices();
  members_.remove(node);
  const open_calls open = std::move(calls_.extract(node).mapped());
  outcome ? open.enrolment.reply() : open.enrolment.fail(outcome.failure());
  if (open.meeting) {
    open.meeting->second.fail(outcome ? why_dismissed() : outcome.failure());
  }
  return control_.remove(node) || had_slices;
}

void run_control::end(const result<void>& outcome) {
  if (std::exchange(phase_, phase::over) == phase::over) {
    return;
  }
  cancel_timer_();
  stop_watching_();
  control_.abandon();
  state_.reset();
  if (!outcome) {
    stop_ = stop{outcome.failure(), stop::saving::never};
  }
  checkpoints_.reset();
  close_log([this, outcome] { dismiss_all(outcome); });
}

void run_control::dismiss_all(const result<void>& outcome) {
  proto::RunEvent event;
  if (!outcome) {
    *event.mutable_failure() = to_proto(outcome.failure());
  }
  if (stage_ == stage::finished) {
    recover_ranks();
  }
  for (const std::uint64_t node : members_.in_role(role::waiting)) {
    if (members_.find(node)->trains()) {
      *event.add_seats() = seat_of(node);
    }
  }
  event.set_has_started(stage_ != stage::unstarted);
  tell(proto::RunEvent::ENDED, std::move(event));
  while (!calls_.empty()) {
    const bool may_read = !outcome && members_.entries().at(calls_.begin()->first).has_slices() &&
                          !calls_.begin()->second.has_ended;
    dismiss(calls_.begin()->first, stage_ == stage::finished && !may_read ? result<void>{} : outcome);
  }
}

void run_control::recover(int rank) {
  // Nobody takes over what the first trainer does after the loop, such as saving the result.
  if (rank != last_first_) {
    self_.node().recovered(rank);
  }
}

void run_control::recover_ranks() {
  std::ranges::for_each(std::exchange(unrecovered_, {}), [this](int rank) { recover(rank); });
}

}  // namespace troupe
