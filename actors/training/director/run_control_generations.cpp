// The generations of a run.

#include <troupe/actors/checkpoints/saving/warm_start.hpp>
#include <troupe/actors/training/director/run_control.hpp>
#include <troupe/actors/training/trainer/stored_state.hpp>
#include <troupe/messages/text/fail.hpp>
#include <troupe/runtime/node/job_view.hpp>

#include <algorithm>
#include <limits>
#include <ranges>

namespace troupe {

void run_control::aim() {
  std::vector<candidate> candidates;
  const bool stand_in = members_.trainers_stand_in();
  for (const std::uint64_t node :
       members_.select([](const auto& one) { return one.stays() && one.is_vetted; })) {
    candidates.push_back(control_.as_candidate(node, stand_in && members_.find(node)->trains()));
    candidates.back().is_slow = paces_.is_slow(node);
  }
  control_.aim_at(std::move(candidates));
}

controller::terms run_control::terms(bool is_between_steps) const {
  return {is_sync() ? std::optional{members_.select(&run_members::entry::has_slices)} : std::nullopt,
          is_between_steps};
}

/// The last trainers wait for a meeting if they can, since they have a state to hand over.
bool run_control::can_retire_now(const run_members::entry& member) {
  const auto some_active = [this](departure leaves) {
    return !members_.select([=](const auto& one) { return one.part == role::active && one.leaves == leaves; })
                .empty();
  };
  return member.part == role::active && member.leaves >= departure::overdue && !stop_ &&
         (some_active(departure::none) || some_active(departure::forced));
}

/// Whether something cannot wait for a meeting.
bool run_control::is_pressed() {
  bool is_due = false;
  for (const auto& [node, member] : members_.entries()) {
    if (stop_ && member.part == role::active && member.leaves == departure::forced) {
      stop_->saves = stop::saving::now_or_never;
    }
    is_due =
        is_due || can_retire_now(member) ||
        (member.leaves >= departure::overdue && !member.has_slices() && control_.can_improve(terms(false)));
  }
  return is_due || (stop_ && stop_->saves >= stop::saving::now_or_at_meeting);
}

void run_control::pause_trainers(bool halts,
                                 const std::function<void(const std::function<void()>&)>& meanwhile,
                                 const std::function<void(const steps_by_node&)>& go_on) {
  message<proto::Pause> order;
  order.body.set_halts(halts);
  const auto paused = std::make_shared<steps_by_node>();
  const auto summed = std::make_shared<std::optional<std::int64_t>>();
  const auto answers = std::make_shared<std::vector<std::pair<std::uint64_t, future<void>>>>();
  for (const std::uint64_t node : members_.in_role(role::active)) {
    answers->emplace_back(node, call_async(self_, trainer_on(node), order, no_time_limit)
                                    .then([paused, summed, node](const message<proto::Paused>& at) {
                                      *summed =
                                          std::min(summed->value_or(at.body.summed()), at.body.summed());
                                      (*paused)[node] = at.body.steps();
                                    }));
  }
  meanwhile([this, answers, paused, summed, go_on] {
    control_.then_all(std::move(*answers), [this, paused, summed, go_on] {
      summed_ = summed->value_or(summed_);
      go_on(*paused);
    });
  });
}

void run_control::change() {
  cancel_timer_();
  phase_ = phase::busy;
  standstill_.reset();
  pause_trainers(
      true, [this](const auto& go_on) { control_.halt(go_on); },
      [this](const steps_by_node& paused) {
        stop_ = stop_ || stage_ == stage::finished ? stop_ : reason_to_stop();
        // A step that some shards have applied in one pass needs the same trainers on the others.
        const bool is_torn = is_sync() && !has_own_optimizer() && !control_.found().level();
        const node_list retiring =
            members_.select([&](const auto& one) { return !is_torn && can_retire_now(one); });
        if (retiring.empty() && !stop_) {
          go_on_or_back(paused);
          return;
        }
        fetch_state([this, paused, retiring] {
          std::ranges::for_each(retiring,
                                [this](std::uint64_t node) { members_.find(node)->part = role::retired; });
          go_on_or_back(paused);
        });
      });
}

void run_control::go_on_or_back(const steps_by_node& paused) {
  aim();
  if (has_own_optimizer() && control_.is_loaded()) {
    control_.settle_at(summed_);
  }
  const bool is_empty = members_.in_role(role::active).empty() && stage_ != stage::finished;
  if (control_.found().is_whole() && stage_ != stage::unstarted && (!is_empty || stand_empty())) {
    go_on(paused);
    return;
  }
  control_.unload();
  if (stage_ == stage::finished) {
    end(all_copies_gone());
  } else {
    stop_ ? go_idle() : go_back(paused);
  }
}

bool run_control::stand_empty() {
  settlement& found = control_.found();
  const standstill at{std::ranges::min(found.least), found.level().has_value()};
  found.kept.reset();
  if (!state_ || state_->body.steps() != at.steps || (has_own_optimizer() && state_->arrays.empty())) {
    if (has_own_optimizer() || (plan().has_state() && std::ranges::max(found.most) > 0)) {
      return false;
    }
    const auto last = std::ranges::find(found.records, at.steps, &proto::Record::number);
    const proto::Record record = last != found.records.end() ? *last : proto::Record{};
    stream_positions positions;
    move_positions(positions, record.positions());
    state_ = message<proto::LoopState>{
        {}, store_state(array::copy_of(std::string{}), record.outcome(), positions)};
    state_->body.set_steps(at.steps);
    state_->body.set_shared(record.shared());
  }
  standstill_ = at;
  return true;
}

bool run_control::stops_where_halted() {
  if (!stop_ || stop_->saves < stop::saving::now_or_at_meeting) {
    return false;
  }
  if (state_ && !(plan().state_on_demand() && state_->arrays.empty()) &&
      control_.found().level() == state_->body.steps()) {
    standstill_ = standstill{state_->body.steps()};
  } else if (stop_->saves == stop::saving::now_or_never) {
    control_.unload();
  }
  if (standstill_ || !control_.is_loaded()) {
    return true;
  }
  stop_->saves = stop::saving::at_meeting;
  return false;
}

void run_control::go_on(const steps_by_node& paused) {
  const std::optional<standstill> at = gathered();
  const bool is_between_steps = at || stage_ == stage::finished;
  const node_list trainers = members_.select(&run_members::entry::has_slices);
  control_.service().set_trainers(std::max(static_cast<int>(trainers.size()), 1));
  members_.name_devices(control_.service());
  members_.name_hosts(control_.service(), trainers);
  control_.resume({}, terms(is_between_steps), [this, paused, at, is_between_steps, trainers] {
    const settlement& found = control_.found();
    if (!at && stops_where_halted()) {
      go_idle();
      return;
    }
    proto::Assignment common;
    common.set_step(at ? at->steps : std::ranges::min(found.least));
    common.set_safe_steps(control_.service().commits_steps() ? found.least.front() + (found.kept ? 1 : 0)
                                                             : 0);
    const std::int64_t soonest = meeting_after(paused, std::ranges::max(found.most));
    if (at && at->steps >= next_meeting_) {
      next_meeting_ = 0;
    }
    if (!is_between_steps) {
      common.set_calm_from(std::ranges::max(paused | std::views::values) + 1);
      next_meeting_ = next_meeting_ > 0 ? next_meeting_ : soonest;
    }
    watched_until_ = is_loss_new_ ? std::max(watched_until_, soonest + 1) : watched_until_;
    if (!trainers.empty() && (is_loss_new_ || trainers != trainers_)) {
      resumed_.emplace().set_step(common.step());
    }
    const bool admits = !members_.in_role(role::admitted).empty();
    assign(std::move(common), trainers, is_between_steps);
    if (admits) {
      release();
    }
    go_idle();
  });
}

error run_control::all_copies_gone() const {
  return last_loss_.value_or(generation_over())
      .during(
          stage_ == stage::finished
              ? "the run has finished, and since then every copy of a part of its tables or weights has gone"
              : "every copy of a part of the weights is gone, and there is no checkpoint to go back to");
}

bool run_control::awaits_first_weights() const {
  return expects_replacement() || !members_
                                       .select([](const run_members::entry& one) {
                                         return one.trains() && one.part == role::waiting && one.stays();
                                       })
                                       .empty();
}

void run_control::go_back(const steps_by_node& paused) {
  if (!checkpoints_) {
    load({.slices = slices_ > 0 ? slices_ : members_.planned_trainers()}, paused);
    return;
  }
  // The folder's errors are never a lost peer's, but that of the default is.
  const auto planned =
      detail::attempt([this] { return slices_ > 0 ? slices_ : members_.planned_trainers(); });
  control_.then(checkpoints_->search([planned] { return planned.value(); })
                    .then_result([](result<checkpoint_queue::newest> found) {
                      return std::optional{std::move(found)};
                    }),
                [this, paused](const std::optional<result<checkpoint_queue::newest>>& found) {
                  load(found.value().value(), paused);
                });
}

void run_control::plan_warm_start(const std::function<void()>& go_on) {
  const auto make_plan = [&files = self_.node().disk(), given = members_.first()->setup().start_from(),
                          wanted = catalog{plan().catalog()}] {
    return explain_failure([] { return "'start_from'"; },
                           [&] { return troupe::plan_warm_start(files, given, wanted); });
  };
  control_.then(
      self_.node().offload(make_plan, offload_start::at_once), [this, go_on](proto::WarmStart made) {
        for (const std::string& sentence : made.unmatched()) {
          self_.node().log(log_level::warning, fmt::format("starting from {}: {}", made.source(), sentence));
        }
        unmatched_.assign(made.unmatched().begin(), made.unmatched().end());
        warm_start_ = std::move(made);
        go_on();
      });
}

void run_control::load(const checkpoint_queue::newest& found, const steps_by_node& paused) {
  if (!found.step && !warm_start_ && !members_.first()->setup().start_from().source().empty()) {
    plan_warm_start([this, found, paused] { load(found, paused); });
    return;
  }
  slices_ = found.slices;
  members_.retire_leavers();
  // The survivors have lost their first weights, and one that has not started has them.
  if (!found.step && !members_.in_role(role::active).empty()) {
    std::ranges::for_each(members_.entries(), [](auto& entry) { entry.second.is_ready = true; });
  }
  std::ranges::for_each(admissible(),
                        [this](std::uint64_t node) { members_.find(node)->part = role::admitted; });
  const node_list trainers = staying_trainers();
  if (trainers.empty() || (members_.in_role(role::active).empty() && !is_enough(trainers.size()))) {
    std::ranges::for_each(trainers,
                          [this](std::uint64_t node) { members_.find(node)->part = role::waiting; });
    go_idle();
    return;
  }

  proto::Resume order;
  if (has_own_optimizer() && plan().catalog().tables().empty()) {  // The shards have nothing to load.
    if (!found.step) {
      std::ignore = members_.source_of_first_weights();
    }
  } else if (found.stored.stored) {
    *order.mutable_stored() = *found.stored.stored;
  } else if (has_own_optimizer() && !members_.in_role(role::active).empty()) {
    throw all_copies_gone();  // Their weights could not start afresh with the tables.
  } else if (members_.in_role(role::admitted).empty()) {
    if (!awaits_first_weights()) {
      throw all_copies_gone();
    }
    go_idle();
    return;
  } else {
    *order.mutable_first_weights() = members_.source_of_first_weights();
    if (warm_start_) {
      *order.mutable_warm_start() = *warm_start_;
    }
  }
  proto::Service& service = control_.service();
  *service.mutable_catalog() = plan().catalog();
  service.set_trainers(static_cast<int>(trainers.size()));
  service.set_first_step(found.step.value_or(0));
  service.set_slices(slices_);
  service.set_streams(is_sync() ? 1 : slices_in_step());
  service.set_copies(plan().copies());
  members_.name_devices(service);
  members_.name_hosts(service, trainers);

  std::vector<std::pair<std::uint64_t, future<void>>> seen;
  const bool stand_in = members_.trainers_stand_in();
  for (const auto& [node, member] : members_.entries()) {
    if (checkpoints_ && !member.sees_folder && member.is_vetted && !(stand_in && member.trains())) {
      seen.emplace_back(node, checkpoints_->check_seen_by(shard_on(node)).then(self_, [this, own = node] {
        if (run_members::entry* seeing = members_.find(own)) {
          seeing->sees_folder = true;
        }
      }));
    }
  }
  const auto start = [this, found, paused, trainers] { start_from(found, paused, trainers); };
  control_.then_all(std::move(seen), [this, order, start] {
    aim();
    staying_trainers().empty() ? change() : control_.load(order, terms(true), start);
  });
}

void run_control::start_from(const checkpoint_queue::newest& found, const steps_by_node& paused,
                             const node_list& trainers) {
  const std::int64_t steps = found.step.value_or(0);
  const std::vector<std::int64_t> ledger(control_.service().streams(), steps);
  control_.found() = {.least = ledger, .most = ledger};
  state_ = message<proto::LoopState>{{}, found.stored.state};
  state_->body.set_steps(steps);
  saved_until_ = summed_ = steps;
  next_meeting_ = 0;
  keepers_.Clear();

  // A step is a replay if the first trainer has got to its end, as it will have when it hears of this. One
  // in which rows or weights were read may have been interrupted.
  std::int64_t reached = steps;
  if (!paused.empty()) {
    const auto first = paused.find(trainers_.front());
    reached = first != paused.end() ? first->second : std::ranges::min(paused | std::views::values);
    replay_until_ =
        std::max(replay_until_, reached + (first != paused.end() && !loops_read_shards() ? 1 : 0));
    watched_until_ = std::max(watched_until_, meeting_after(paused, steps) + 1);
  } else if (stage_ != stage::unstarted) {  // Nobody knows at which step the last trainer was lost.
    watched_until_ = std::numeric_limits<std::int64_t>::max();
  }
  if (stage_ != stage::unstarted || steps > 0 || last_loss_) {
    resumed_.emplace().set_step(steps);
    resumed_->set_redone(std::max<std::int64_t>(reached - steps, 0));
    resumed_->set_from_checkpoint(found.step.has_value() || stage_ != stage::unstarted);
  }
  proto::Assignment common;
  common.set_step(steps);
  common.set_restarts(true);
  common.set_safe_steps(steps);
  common.set_meets_first(stage_ == stage::unstarted);
  assign(std::move(common), trainers, true);
  release();
  go_idle();
}

void run_control::assign(proto::Assignment common, const node_list& trainers, bool is_between_steps) {
  const proto::Service& service = *common.mutable_service() = control_.service();
  const settlement& found = control_.found();
  self_.node().log(log_level::info,
                   fmt::format("generation {} has {} trainers and {} shards, from step {}",
                               control_.generation(), trainers.size(), service.places_size(), common.step()));
  if (std::exchange(stage_, std::max(stage_, stage::training)) == stage::unstarted) {
    tell_of_start(common.step(), trainers.size(), false);
  }
  recover_ranks();
  trainers_ = trainers;
  if (trainers.empty()) {
    return;
  }
  is_loss_new_ = false;
  released_at_ = self_.node().now();
  paces_.start_over(slices_in_step(), trainers);
  keep_watch();
  if (resumed_) {
    resumed_->set_trainers(static_cast<int>(trainers.size()));
  }
  const node_list admitted = members_.in_role(role::admitted);
  const bool may_admit = launcher_.may_admit() && !job_view::of(self_).settings().holds_head;
  common.mutable_unmatched()->Add(unmatched_.begin(), unmatched_.end());
  proto::Enrol& first = *common.mutable_first();
  *first.mutable_member() = members_.first()->member();
  *first.mutable_setup() = members_.first()->setup();
  *first.mutable_trainer() = members_.first()->trainer();
  first.set_first_weights(members_.first()->first_weights());
  common.set_deals_anew(is_between_steps);
  common.set_meeting(next_meeting_);
  common.set_replay_until(replay_until_);
  common.set_watched_until(watched_until_);
  common.set_awaits_step(resumed_.has_value());
  common.mutable_trainer_nodes()->Add(trainers.begin(), trainers.end());
  common.mutable_admitted()->Add(admitted.begin(), admitted.end());
  slice_dealer::hands hands =
      is_between_steps ? dealer_.deal(trainers, shares(trainers), dealing()) : dealer_.hand_on(trainers);
  common.mutable_owners()->Add(dealer_.owners().begin(), dealer_.owners().end());
  for (std::size_t trainer = 0; trainer < trainers.size(); ++trainer) {
    run_members::entry& member = members_.entries().at(trainers[trainer]);
    message<proto::Assignment> part{common};
    part.body.set_trainer(static_cast<int>(trainer));
    part.body.set_keeps_result(may_admit && trainer < 2);
    make_up_arrears(trainers[trainer], part.body, hands[trainers[trainer]]);
    for (const int slice : hands[trainers[trainer]]) {
      const int stream = is_sync() ? 0 : slice;
      proto::Assignment::Share& added = *part.body.add_shares();
      added.set_slice(slice);
      added.set_from(found.least[stream] + (found.kept ? 1 : 0));
      added.set_is_torn(!is_sync() && found.most[stream] > found.least[stream]);
    }
    if (common.restarts() || member.part == role::admitted) {
      part.body.set_restarts(true);
      part.body.set_shared(state_.value().body.shared());
      part.arrays = common.step() > 0 || has_own_optimizer() ? state_->arrays : std::vector<array>{};
    }
    member.part = role::active;
    member.has_started = true;
    send(self_, trainer_on(trainers[trainer]), std::move(part));
  }
}

}  // namespace troupe
