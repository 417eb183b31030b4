// The generations of a run. direction_members.cpp has what starts and ends them.

#include <troupe/actors/training/director/direction.hpp>
#include <troupe/actors/training/loop/schedule.hpp>
#include <troupe/messages/schemas/failure.hpp>
#include <troupe/messages/text/fail.hpp>

#include <algorithm>
#include <limits>

namespace troupe {

std::optional<error> direction::reason_to_stop() const {
  const bool waits = plan().min_trainers() > 0 || launcher_.awaits_trainers;
  const bool has_trainers = members_.count_trainers(false) > 0;
  const bool last_trainers_leave = !has_trainers && members_.count_trainers(true) > 0;
  const bool can_outlast_all = waits && checkpoints_;
  if (members_.poison()) {
    return members_.poison();
  }
  if (suspended_ || (last_trainers_leave && !waits) || (members_.all_leaving() && !can_outlast_all)) {
    return error{errc::cancelled, "the run was told to stop"};
  }
  if (!has_trainers && !waits && !expects_replacement()) {
    return last_loss_.value_or(error{errc::cancelled, "the last one has left"}).during("no trainer is left");
  }
  return std::nullopt;
}

void direction::recast() {
  cancel_timer_();
  handing_over_ = false;
  awaited_save_.reset();
  phase_ = phase::building;
  for (auto& [node, open] : calls_) {
    if (const auto call = std::exchange(open.finish, std::nullopt)) {
      call->fail(generation_over());
    }
  }
  if (finished_ && !has_readers()) {
    end({});
    return;
  }
  stopping_ = stopping_ ? stopping_ : reason_to_stop();
  const bool restorable = custodian_.restorable_step().has_value();
  if (stopping_ && (!checkpoints_ || !restorable || !trained_)) {
    end(stopping_->code() == errc::cancelled && !checkpoints_
            ? error{errc::cancelled, fmt::format("{}, and has no folder for a checkpoint", stopping_->what())}
            : *stopping_);
    return;
  }
  if (!restorable && trained_ && (!checkpoints_ || finished_)) {
    end(all_copies_gone());
    return;
  }
  cast_ = members_.cast(only_saves());
  if (cast_.trainers.empty() && !stopping_) {
    await_replacement();
  }
  custodian_.halt([this] { find_values(); });
}

error direction::all_copies_gone() const {
  return last_loss_.value_or(generation_over())
      .during("every copy of a part of the weights is gone, and there is no checkpoint to go back to");
}

void direction::await_replacement() {
  if (plan().min_trainers() == 0 && !launcher_.awaits_trainers) {
    cancel_timer_ =
        self_.after(replacement_poll, [this] { reason_to_stop() ? recast() : await_replacement(); });
  }
}

void direction::find_values() {
  if (const auto step = custodian_.restorable_step()) {
    build({}, *step);
    return;
  }
  const auto start_from = [this](const checkpoint_queue::newest& found) {
    slices_ = found.slices;
    state_ = found.stored.state;
    from_checkpoint_ = found.step.has_value();
    proto::Rebuild order;
    if (found.step) {
      order.mutable_files()->mutable_files()->Add(found.stored.files.begin(), found.stored.files.end());
      order.mutable_files()->mutable_versions()->Add(found.stored.versions.begin(),
                                                     found.stored.versions.end());
    } else if (trained_) {
      throw all_copies_gone();
    } else if (cast_.trainers.empty()) {
      return;  // The first to come brings the weights.
    } else {
      *order.mutable_trainer() = members_.source_of_first_weights();
    }
    build(std::move(order), found.step.value_or(0));
  };
  if (checkpoints_) {
    // The folder's errors are never a lost peer's, but that of the default is.
    const auto planned = detail::attempt([this] { return std::int64_t{members_.planned_trainers()}; });
    custodian_.then(checkpoints_->search([planned] { return planned.value(); })
                        .then_result([](result<checkpoint_queue::newest> found) {
                          return std::optional{std::move(found)};
                        }),
                    [start_from](const std::optional<result<checkpoint_queue::newest>>& found) {
                      start_from(found.value().value());
                    });
  } else {
    start_from({.slices = slices_ > 0 ? slices_ : members_.planned_trainers()});
  }
}

void direction::build(proto::Rebuild order, std::int64_t step) {
  if (cast_.nodes.empty()) {
    report_waiting();
    return;
  }
  proto::Service& service = *order.mutable_service();
  *service.mutable_catalog() = plan().catalog();
  service.set_trainers(std::max(static_cast<int>(cast_.trainers.size()), 1));
  service.set_first_step(step);
  service.set_slices(slices_);
  members_.name_devices(service);

  std::vector<std::pair<std::uint64_t, future<void>>> seen;
  for (const std::uint64_t node : std::span{cast_.nodes}.first(checkpoints_ ? cast_.shards : 0)) {
    if (const run_members::entry& member = members_.entries().at(node); !member.has_held_shard) {
      const auto shard = handle_at<shard_actor>(self_, member.enrolment.shard());
      seen.emplace_back(
          node, checkpoints_.value().check_seen_by({shard, node, fmt::format("rank {}", member.rank())}));
    }
  }
  custodian_.then_all(std::move(seen), [this, order = std::move(order), step] {
    custodian_.rebuild(order, cast_.nodes, cast_.shards, [this, step] {
      custodian_.capture(step, 0, [this, step](std::int64_t /*version*/) { save_if_owed(step); });
    });
  });
}

void direction::save_if_owed(std::int64_t step) {
  if (!checkpoints_ || !checkpoints_->owes(step, only_saves())) {
    on_built();
    return;
  }
  // It is reported even if this generation does not last.
  checkpoints_->save(custodian_.shards(), step, state_)
      .then(self_, [this, generation = custodian_.generation()](const proto::SavedCheckpoint& saved) {
        if (report(saved)) {
          *assignment_.add_checkpoints() = saved;
        }
        if (is_current(generation) && !is_cut_short(saved)) {
          on_built();
        }
      });
}

bool direction::is_cut_short(const proto::SavedCheckpoint& saved) {
  return saved.has_failure() && from_proto(saved.failure()).code() == errc::lost_peer;
}

bool direction::report(const proto::SavedCheckpoint& saved) {
  if (is_cut_short(saved) || (!saved.has_failure() && saved.folder().empty())) {
    return false;
  }
  if (saved.has_failure()) {
    self_.node().log(log_level::warning, saved.failure().text());
  }
  proto::RunEvent event;
  *event.mutable_checkpoint() = saved;
  tell(proto::RunEvent::SAVED, std::move(event));
  return true;
}

void direction::on_built() {
  const proto::Service& service = custodian_.shards().service().body;
  if (stopping_) {
    const std::int64_t saved = checkpoints_.value().newest_step();
    const error cause = stopping_->code() == errc::cancelled && saved >= 0
                            ? make_error(errc::cancelled, "{}, and its newest checkpoint is of step {}",
                                         stopping_->what(), saved)
                            : *stopping_;
    after_drafts([this, cause] { end(cause); });
    return;
  }
  if (members_.all_leaving()) {  // Those who join will start from the checkpoint.
    std::ranges::for_each(members_.leavers(), [this](std::uint64_t node) { dismiss(node, why_dismissed()); });
    recast();
    return;
  }
  phase_ = phase::built;
  *assignment_.mutable_service() = service;
  assignment_.set_folder(members_.first()->setup().folder());
  saves_over_until_ = service.first_step();
  self_.node().log(log_level::info, fmt::format("generation {} has {} trainers and {} shards, from step {}",
                                                custodian_.generation(), cast_.trainers.size(), cast_.shards,
                                                service.first_step()));
  for (std::size_t i = 0; i < cast_.nodes.size(); ++i) {
    run_members::entry& member = members_.entries().at(cast_.nodes[i]);
    member.proven = true;
    member.has_held_shard = member.has_held_shard || std::cmp_less(i, cast_.shards);
  }
  for (const std::uint64_t node : members_.leavers()) {
    dismiss(node, why_dismissed());
  }
  recover_ranks();
  if (finished_ && !has_readers()) {
    end({});
    return;
  }
  if (std::ssize(cast_.trainers) < std::max(plan().min_trainers(), 1) && !finished_) {
    report_waiting();
  }
  assign_if_gathered();
}

void direction::report_waiting() const {
  proto::RunEvent event;
  event.set_trainers(static_cast<int>(cast_.trainers.size()));
  tell(proto::RunEvent::WAITING, std::move(event));
}

void direction::resume(const proto::Resume& request, const deferred<proto::Assignment>& call) {
  const auto found = calls_.find(request.node());
  if (found == calls_.end()) {
    call.fail(why_dismissed());
    return;
  }
  found->second.resume.emplace(request, call);
  assign_if_gathered();
}

void direction::assign_if_gathered() {
  const auto asks = [this](std::uint64_t node) {
    const auto& call = calls_.at(node).resume;
    return call && !is_current(call->first.generation());
  };
  if (phase_ != phase::built) {
    return;
  }
  if (finished_) {  // Only those that read rows ask.
    std::ranges::for_each(cast_.trainers, [&](std::uint64_t node) { asks(node) ? assign(node) : void(); });
    return;
  }
  if (std::ssize(cast_.trainers) < std::max(plan().min_trainers(), 1) ||
      !std::ranges::all_of(cast_.trainers, asks)) {
    return;
  }

  // A step is a replay if the first trainer has got to its end. If that one is gone, only those that were
  // applied.
  const std::int64_t step = assignment_.service().first_step();
  std::int64_t handled = -1;
  std::int64_t least = std::numeric_limits<std::int64_t>::max();
  std::int64_t most = step;
  for (const std::uint64_t node : cast_.trainers) {
    if (const proto::Resume& seen = calls_.at(node).resume.value().first; seen.generation() > 0) {
      handled = std::max(handled, seen.handled());
      least = std::min(least, seen.reached());
      most = std::max(most, seen.reached());
    }
  }
  const bool is_sync = consistency_of(plan().catalog()).is_sync();
  const std::int64_t applied =
      is_sync ? std::min(least, most) : step;  // Else it may have been behind them all.
  assignment_.set_replay_until(std::max(assignment_.replay_until(), handled >= 0 ? handled : applied));

  // With no trainer left from before, nobody knows at which step the last was lost.
  assignment_.set_watched_throughout(assignment_.watched_throughout() ||
                                     (trained_ && least == std::numeric_limits<std::int64_t>::max()));

  proto::RunEvent event;
  event.set_step(step);
  event.set_trainers(static_cast<int>(cast_.trainers.size()));
  event.set_redone(most - step);
  event.set_from_checkpoint(std::exchange(from_checkpoint_, false));
  resumed_ = trained_ || step > 0 || last_loss_ ? std::optional{event} : std::nullopt;
  if (!std::exchange(trained_, true)) {
    event.set_slices(slices_);
    event.set_saves(checkpoints_.has_value());
    event.set_total_steps(schedule{plan()}.steps());
    std::ranges::for_each(cast_.nodes, [&](std::uint64_t node) { *event.add_seats() = seat_of(node); });
    tell(proto::RunEvent::STARTED, std::move(event));
  }
  phase_ = phase::running;
  std::ranges::for_each(cast_.trainers, std::bind_front(&direction::assign, this));
  assignment_.clear_checkpoints();
}

void direction::assign(std::uint64_t node) {
  message<proto::Assignment> part{assignment_, state_};
  part.body.set_trainer(static_cast<int>(std::ranges::find(cast_.trainers, node) - cast_.trainers.begin()));
  if (part.body.trainer() > 0) {
    part.body.clear_checkpoints();
  }
  std::exchange(calls_.at(node).resume, std::nullopt).value().second.reply(std::move(part));
}

void direction::commit(const message<proto::SnapshotTaken>& taken, const deferred<>& call) {
  if (!is_current(taken.body.generation())) {
    call.fail(generation_over());
    return;
  }
  custodian_.commit(taken.body.step());
  members_.acquit_before(taken.body.step());
  state_ = taken.arrays;
  call.reply();
  if (handing_over_) {
    recast();
  } else if (taken.body.step() > assignment_.replay_until() + 1 && ++calm_snapshots_ == 3) {
    assignment_.set_watched(false);
  }
}

void direction::publish(const message<proto::DraftWritten>& written,
                        const deferred<proto::SavedCheckpoint>& call) {
  if (!is_current(written.body.generation())) {
    call.fail(generation_over());
    return;
  }
  checkpoints_.value().publish(written).then(
      self_, [this, call, generation = written.body.generation()](const proto::SavedCheckpoint& saved) {
        report(saved);
        is_cut_short(saved) ? call.fail(generation_over()) : call.reply({saved});
        if (is_current(generation) && !is_cut_short(saved)) {
          saves_over_until_ = saved.step();
          end_if_saved();
        }
      });
}

void direction::note(const proto::AtSlice& notice) {
  if (run_members::entry* member = members_.find(notice.node())) {
    members_.move_on(
        *member, notice.slice() < 0 ? std::nullopt : std::optional{std::pair{notice.step(), notice.slice()}});
  }
}

void direction::note(const proto::FirstStepApplied& notice) {
  if (is_current(notice.generation())) {
    if (const auto event = std::exchange(resumed_, std::nullopt)) {
      tell(proto::RunEvent::RESUMED, *event);
    }
  }
}

void direction::finish(const proto::Finish& request, const deferred<>& call) {
  if (!is_current(request.generation())) {
    call.fail(generation_over());
    return;
  }
  calls_.at(request.node()).finish = call;
  if (!std::ranges::all_of(cast_.trainers,
                           [this](std::uint64_t node) { return calls_.at(node).finish.has_value(); })) {
    return;
  }
  const auto release = [this] {
    finished_ = true;
    recover_ranks();
    last_first_ = members_.entries().at(cast_.trainers.front()).rank();
    for (auto& [node, open] : calls_) {
      if (const auto waiting = std::exchange(open.finish, std::nullopt)) {
        waiting->reply();
      }
    }
    for (const std::uint64_t node : members_.newcomers()) {
      dismiss(node, why_dismissed());
    }
    checkpoints_.reset();
    if (handing_over_) {
      recast();
    }
  };
  after_drafts(release);
}

/// Removes those that earlier generations have left, when no save is under way.
void direction::after_drafts(const std::function<void()>& go_on) {
  if (checkpoints_ && custodian_.generation() > 1) {
    custodian_.then(checkpoints_->remove_drafts().then_result([](const result<void>&) {}), go_on);
  } else {
    go_on();
  }
}

}  // namespace troupe
