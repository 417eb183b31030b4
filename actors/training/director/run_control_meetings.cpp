// What a run does next, and its meetings.

#include <troupe/actors/training/director/run_control.hpp>
#include <troupe/messages/schemas/failure.hpp>
#include <troupe/messages/text/fail.hpp>

#include <algorithm>

namespace troupe {

std::optional<run_control::stop> run_control::reason_to_stop() const {
  const bool waits = plan().min_trainers() > 0 || awaits_trainers();
  const bool has_trainers = members_.count_trainers(false) > 0;
  const bool last_trainers_leave = !has_trainers && members_.count_trainers(true) > 0;
  if (members_.poison()) {
    return stop{*members_.poison(), stop::saving::now_or_never};
  }
  if (is_suspended_ || (last_trainers_leave && !waits) ||
      (members_.all_leaving() && !(waits && checkpoints_))) {
    return stop{{errc::cancelled, "the run was told to stop"}, stop::saving::at_meeting};
  }
  if (!has_trainers && !waits && !expects_replacement()) {
    return stop{
        last_loss_.value_or(error{errc::cancelled, "the last one has left"}).during("no trainer is left"),
        stop::saving::now_or_never};
  }
  return std::nullopt;
}

void run_control::go_idle() {
  phase_ = phase::idle;
  reconsider();
}

void run_control::reconsider() {
  if (phase_ != phase::idle) {
    return;
  }
  cancel_timer_();
  aim();
  for (const std::uint64_t node :
       members_.select([](const auto& one) { return !one.stays() && !one.has_slices(); })) {
    if (!control_.has_place(node) || !control_.is_loaded()) {
      dismiss(node, stage_ == stage::finished ? result<void>{} : why_dismissed());
    }
  }
  if (stage_ == stage::finished) {
    if (has_readers() && !members_.all_leaving()) {
      regroup();
    } else {
      end({});
    }
    return;
  }
  stop_ = stop_ ? stop_ : reason_to_stop();
  if (stage_ == stage::training && !staying_trainers().empty()) {
    let_newcomers_wait();
  }
  if (stop_ && (stop_->saves == stop::saving::never || !checkpoints_ || !control_.is_loaded())) {
    if (!is_saving_) {
      finish();
    }
  } else if (!control_.is_loaded()) {
    can_load() ? change() : wait_for_trainers();
  } else if (const std::optional<standstill> at = gathered()) {
    hold_meeting(*at);
  } else if (is_pressed()) {
    change();
  } else if (next_meeting_ == 0 && wants_meeting()) {
    call_meeting();
  }
}

bool run_control::can_load() const {
  if (members_.in_role(role::active).empty()) {
    return is_enough(admissible().size());
  }
  return !admissible().empty() || !awaits_first_weights();
}

void run_control::wait_for_trainers() {
  if (const int count = members_.count_trainers(false); std::exchange(reported_waiting_, count) != count) {
    proto::RunEvent event;
    event.set_trainers(count);
    tell(proto::RunEvent::WAITING, std::move(event));
  }
  if ((plan().min_trainers() == 0 && !awaits_trainers()) ||
      (!control_.is_loaded() && !staying_trainers().empty())) {
    cancel_timer_ = self_.after(replacement_poll, [this] { reconsider(); });
  }
}

/// Those that are late count, or the others would wait here for those who wait for them in another run.
bool run_control::is_enough(std::size_t trainers) const {
  const std::size_t late = candidates(arrival::late).size() - candidates(arrival::busy).size();
  return trainers > 0 && std::cmp_greater_equal(trainers + late, plan().min_trainers());
}

run_control::node_list run_control::staying_trainers() const {
  return members_.select([](const run_members::entry& one) { return one.has_slices() && one.stays(); });
}

run_control::node_list run_control::candidates(arrival latest) const {
  return members_.select([&](const run_members::entry& one) {
    const bool is_late = one.enrolment.is_late() && !not_late_.contains(one.enrolment.member().node());
    const arrival when = one.is_ready ? arrival::ready : is_late ? arrival::late : arrival::busy;
    return one.trains() && one.part == role::waiting && one.stays() && one.is_vetted && when <= latest;
  });
}

/// One that is not ready would hold the others up, unless they wait anyway. One that is late waits for them
/// in another run, so they have to go on to that first.
run_control::node_list run_control::admissible() const {
  const std::size_t staying = staying_trainers().size();
  for (const arrival latest : {arrival::ready, arrival::busy}) {
    if (node_list found = candidates(latest); is_enough(staying + found.size())) {
      return found;
    }
  }
  const node_list all = candidates(arrival::late);
  return staying == 0 && std::cmp_greater_equal(all.size(), plan().min_trainers()) ? all : node_list{};
}

/// So that their programs go on to the loop, or to start their other runs.
void run_control::let_newcomers_wait() {
  message<proto::Assignment> wait;
  wait.body.set_trainer(-1);
  wait.body.mutable_service()->set_slices(slices_);
  wait.body.mutable_service()->set_trainers(static_cast<int>(trainers_.size()));
  for (auto& [node, member] : members_.entries()) {
    if (member.trains() && member.part == role::waiting && member.is_vetted &&
        !std::exchange(calls_.at(node).is_told_to_wait, true)) {
      send(self_, trainer_on(node), wait);
    }
  }
}

bool run_control::wants_meeting() {
  const node_list staying = staying_trainers();
  return stop_ || owes_save_ || staying != trainers_ || !is_enough(staying.size()) || !admissible().empty() ||
         !has_dealt(trainers_) || control_.can_improve(terms(false));
}

/// A loop may be sealing its step at this moment, so it can learn of a meeting only for the step after that.
std::int64_t run_control::meeting_after(const steps_by_node& paused, std::int64_t applied) const {
  std::ranges::for_each(paused, [&](const auto& entry) { applied = std::max(applied, entry.second); });
  return std::min(applied + 2, total_steps());
}

void run_control::call_meeting() {
  phase_ = phase::busy;
  pause_trainers(
      false, [](const auto& go_on) { go_on(); },
      [this](const steps_by_node& paused) {
        message<proto::CallMeeting> order;
        order.body.set_steps(next_meeting_ = meeting_after(paused, 0));
        std::ranges::for_each(paused,
                              [&](const auto& entry) { send(self_, trainer_on(entry.first), order); });
        go_idle();
      });
}

void run_control::meet(const proto::Meet& request, const deferred<proto::LoopState>& call) {
  const auto found = calls_.find(request.node());
  if (found == calls_.end()) {
    call.fail(why_dismissed());
    return;
  }
  found->second.meeting.emplace(request.steps(), call);
  found->second.meeting_number = meeting_number(request.steps(), request.lacks_state());
  found->second.lacks_state =
      request.lacks_state() &&
      members_.entries().at(request.node()).enrolment.first_weights() != members_.first()->first_weights();
  for (const std::uint64_t node : request.expected()) {
    if (run_members::entry* newcomer = members_.find(node)) {
      newcomer->is_ready = true;
    } else {
      expected_.insert(node);
    }
  }
  reconsider();
}

std::optional<run_control::standstill> run_control::gathered() const {
  const node_list active = members_.in_role(role::active);
  if (standstill_ || active.empty() || !std::ranges::all_of(active, [this](std::uint64_t node) {
        return calls_.at(node).meeting.has_value();
      })) {
    return standstill_;
  }
  return standstill{calls_.at(active.front()).meeting.value().first};
}

bool run_control::must_share_first_state() {
  const node_list active = members_.in_role(role::active);
  if (!active.empty() && calls_.at(active.front()).lacks_state && !state_) {
    fail(errc::lost_peer,
         "the first trainer has gone before the first step, and the others have other first weights; give "
         "all the "
         "same");
  }
  return std::ranges::any_of(active, [this](std::uint64_t node) { return calls_.at(node).lacks_state; });
}

void run_control::hold_meeting(const standstill& at) {
  const result<bool> shares = detail::attempt([this] { return must_share_first_state(); });
  if (!shares) {
    end(shares.failure());
    return;
  }
  summed_ = at.steps;
  const bool is_last = at.steps == total_steps() && !members_.in_role(role::active).empty();
  const bool is_ending = stop_ || members_.all_leaving();
  const bool saves =
      checkpoints_ && at.is_level && (is_ending ? at.steps : checkpoints_->last_due(at.steps)) > saved_until_;
  const bool needs_state = saves || shares.value() || !admissible().empty() || staying_trainers().empty();
  owes_save_ = false;
  members_.acquit_before(at.steps);
  if (needs_state && (!state_ || state_->body.steps() != at.steps)) {
    fetch_state([this, steps = at.steps] {
      state_ && state_->body.steps() == steps
          ? go_idle()
          : end(make_error(errc::invalid_state, "no trainer has the state of step {}", steps));
    });
  } else if (is_saving_ && (saves || is_last || is_ending)) {
    return;
  } else if (saves) {
    save(at.steps);
  } else if (is_last || stop_) {
    stop_ = is_last ? std::nullopt : stop_;
    finish();
  } else if (is_ending) {  // Those who join will start from the checkpoint.
    control_.unload();
    while (!calls_.empty()) {
      dismiss(calls_.begin()->first, why_dismissed());
    }
    reconsider();
  } else if (!regroup()) {
    release();
    reconsider();
  }
}

bool run_control::regroup() {
  const std::optional<standstill> at = gathered();
  const node_list newcomers = stage_ == stage::finished ? node_list{} : admissible();
  std::ranges::for_each(newcomers,
                        [this](std::uint64_t node) { members_.find(node)->part = role::admitted; });
  members_.retire_leavers();
  const node_list staying = staying_trainers();
  if (staying != trainers_ || control_.can_improve(terms(true)) ||
      (stage_ != stage::finished && !has_dealt(staying))) {
    change();
    return true;
  }
  const bool waits = at && !is_enough(staying.size());
  if (waits) {
    wait_for_trainers();
  }
  return waits;
}

void run_control::release() {
  reported_waiting_.reset();
  released_at_ = self_.node().now();
  for (auto& [node, open] : calls_) {
    if (open.meeting && members_.find(node)->part == role::active) {
      next_meeting_ = open.meeting->first >= next_meeting_ ? 0 : next_meeting_;
      std::exchange(open.meeting, std::nullopt)
          .value()
          .second.reply(std::exchange(open.lacks_state, false) ? state_.value()
                                                               : message<proto::LoopState>{});
    }
  }
  standstill_.reset();
  state_.reset();
}

/// After the last step, or for a stop. No save is under way.
void run_control::finish() {
  after_drafts([this] {
    if (stop_) {
      const error& cause = stop_->cause;
      if (cause.code() != errc::cancelled || stop_->saves == stop::saving::never) {
        end(error{cause});
      } else if (!checkpoints_) {
        end(make_error(errc::cancelled, "{}, and has no folder for a checkpoint", cause.what()));
      } else {
        const std::int64_t saved = checkpoints_->newest_step();
        end(saved < 0 ? error{cause}
                      : make_error(errc::cancelled, "{}, and its newest checkpoint is of step {}",
                                   cause.what(), saved));
      }
      return;
    }
    // A loss meanwhile starts a generation, which comes back here.
    const auto conclude = [this, generation = control_.generation()] {
      if (generation != control_.generation()) {
        return;
      }
      stage_ = stage::finished;
      checkpoints_.reset();
      recover_ranks();
      last_first_ = members_.find(members_.in_role(role::active).front())->rank();
      release();
      for (const std::uint64_t node : members_.in_role(role::waiting)) {
        if (members_.find(node)->trains()) {
          leave(node);
        }
      }
      phase_ = phase::idle;
    };
    close_log(conclude);
  });
}

/// Removes the drafts that lost shards have left.
void run_control::after_drafts(const std::function<void()>& go_on) {
  phase_ = phase::busy;
  if (checkpoints_ && last_loss_ && stage_ != stage::unstarted) {
    control_.then(checkpoints_->remove_drafts().then_result([](const result<void>&) {}), go_on);
  } else {
    go_on();
  }
}

void run_control::fetch_state(const std::function<void()>& go_on) {
  phase_ = phase::busy;
  const node_list active = members_.in_role(role::active);
  if (active.empty()) {
    go_on();
    return;
  }
  control_.then(call_async(self_, trainer_on(active.front()), message<proto::AskState>{}, no_time_limit),
                [this, go_on](message<proto::LoopState> state) {
                  state_ = std::move(state);
                  go_on();
                });
}

void run_control::save(std::int64_t steps) {
  phase_ = phase::busy;
  std::vector<future<void>> seen;
  for (const shard_set::member& owner : control_.shards().owners()) {
    if (!members_.find(owner.node)->sees_folder) {
      seen.push_back(checkpoints_.value().check_seen_by(owner));
    }
  }
  const auto write = [this, steps](const std::optional<error>& blind) {
    saved_until_ = steps;
    if (blind) {
      proto::SavedCheckpoint failed;
      failed.set_step(steps);
      *failed.mutable_failure() =
          to_proto(blind->during(fmt::format("saving the checkpoint of step {}", steps)));
      on_saved(failed);
      go_idle();
      return;
    }
    std::ranges::for_each(control_.shards().owners(),
                          [this](const auto& owner) { members_.find(owner.node)->sees_folder = true; });
    is_saving_ = true;
    checkpoints_.value()
        .save(control_.shards(), steps, state_.value().arrays)
        .then(self_, [this](const proto::SavedCheckpoint& saved) {
          is_saving_ = false;
          on_saved(saved);
          reconsider();
        });
    // A shard answers this after it has copied its values, and writes them meanwhile.
    control_.then(control_.shards().send({}), [this](const auto&) { go_idle(); });
  };
  control_.then(
      when_all(std::move(seen)).then_result([](const result<void>& outcome) -> std::optional<error> {
        if (!outcome && outcome.failure().code() != errc::invalid_argument) {
          outcome.value();
        }
        return outcome ? std::nullopt : std::optional{outcome.failure()};
      }),
      write);
}

void run_control::on_saved(const proto::SavedCheckpoint& saved) {
  if (saved.has_failure() && from_proto(saved.failure()).code() == errc::lost_peer) {
    saved_until_ = checkpoints_ ? std::max<std::int64_t>(checkpoints_->newest_step(), 0) : 0;
    owes_save_ = true;
    return;
  }
  if (saved.has_failure()) {
    self_.node().log(log_level::warning, saved.failure().text());
  }
  proto::RunEvent event;
  *event.mutable_checkpoint() = saved;
  tell(proto::RunEvent::SAVED, std::move(event));
  if (const node_list active = members_.in_role(role::active); !active.empty()) {
    send(self_, trainer_on(active.front()), message<proto::SavedCheckpoint>{saved});
  }
}

}  // namespace troupe
