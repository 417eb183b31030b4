// Going on from a director that was lost with its head. Only the trainers know where the run stands, and that
// director may have reached some of them with its last word and not others.

#include <troupe/actors/training/director/run_control.hpp>
#include <troupe/runtime/membership/membership.hpp>

#include <algorithm>

namespace troupe {
namespace {

const proto::Generation& generation_of(const proto::Enrol& request) {
  return request.standing().last().service().generation();
}

bool has_place_in(const proto::Assignment& last, std::uint64_t node) {
  return std::ranges::count(last.trainer_nodes(), node) > 0 ||
         std::ranges::any_of(last.service().places(),
                             [node](const auto& one) { return one.shard().node() == node; });
}

}  // namespace

void run_control::start(const run_history& history, const std::vector<open_enrolment>& returned,
                        const std::function<void()>& catch_up) {
  keepers_.MergeFrom(history.keepers);
  if (const proto::JobRecord::Folder* folder = inherited_folder(self_, run_)) {
    has_log_ = inherited_.ParseFromString(folder->note());
  }
  const auto newest = std::ranges::max_element(
      returned, {}, [](const open_enrolment& one) { return generation_of(one.request).number(); });
  if (newest != returned.end() && newest->request.standing().has_last()) {
    take_over(history, returned, newest->request, catch_up);
    return;
  }
  if (history.end && (*history.end || history.enrolled.empty())) {
    stage_ = *history.end ? stage::finished : stage_;
    end(*history.end);
  } else {  // No trainer that has started is left, so the run starts again, from its checkpoint.
    await_ranks(history.dismissed);
    std::ranges::for_each(
        returned, [this](const open_enrolment& one) { awaited_.emplace(one.request.member().node(), -1); });
  }
  for (const open_enrolment& one : returned) {
    control_.add(one.request.member(), one.request.shard());
    control_.inherit();
    enrol(one.request, one.call);
  }
  catch_up();
}

void run_control::take_over(const run_history& history, const std::vector<open_enrolment>& returned,
                            const proto::Enrol& newest, const std::function<void()>& catch_up) {
  const proto::Assignment& last = newest.standing().last();
  proto::Enrol first = last.first();
  *first.mutable_plan() = newest.plan();
  members_.inherit(first);
  phase_ = phase::busy;
  stage_ = stage::training;
  slices_ = last.service().slices();
  trainers_.assign(last.trainer_nodes().begin(), last.trainer_nodes().end());
  dealer_.adopt({last.owners().begin(), last.owners().end()});
  unmatched_.assign(last.unmatched().begin(), last.unmatched().end());
  replay_until_ = last.replay_until();
  watched_until_ = last.watched_until();
  last_loss_ = error{errc::lost_peer, "the job's head was lost"};
  is_loss_new_ = true;
  call_membership(self_, message<proto::ListDepartures>{})
      .then(
          self_,
          [this, last](const message<proto::Departures>& all) {
            for (const proto::Departure& gone : all.body.departures()) {
              if (has_place_in(last, gone.member().node()) && !watched_.contains(gone.member().node())) {
                last_loss_ = describe(gone);
                unrecovered_.push_back(gone.member().rank());
              }
            }
            if (phase_ == phase::over && stage_ == stage::finished) {
              recover_ranks();
            }
          },
          [](const error&) {});

  std::int64_t passed = -1;
  bool has_one_service = true;
  for (const open_enrolment& one : returned) {
    inherit_member(one, last);
    if (const proto::Standing& standing = one.request.standing(); standing.has_last()) {
      const bool is_current = generation_of(one.request).service() == generation_of(newest).service();
      has_one_service = has_one_service && (is_current || !has_place_in(last, one.request.member().node()));
      passed = is_current ? std::max(passed, standing.passed()) : passed;
      next_meeting_ = is_current ? std::max(next_meeting_, standing.meeting()) : next_meeting_;
    }
  }
  next_meeting_ = meeting_number(next_meeting_) > passed ? next_meeting_ : 0;
  proto::Service service = last.service();
  *service.mutable_catalog() = plan().catalog();
  control_.adopt(std::move(service));
  control_.inherit();
  if (!has_one_service) {  // It was going back to a checkpoint.
    control_.unload();
  }
  tell_of_start(newest.standing().steps(), members_.in_role(role::active).size(), true);

  if (passed >= meeting_number(total_steps()) || (history.end && *history.end)) {
    stage_ = stage::finished;
    passed = meeting_number(total_steps());
  } else if (plan().checkpoints()) {
    take_over_folder();
  }
  for (const std::uint64_t node : members_.select([](const auto& one) { return !one.is_vetted; })) {
    vet(node);
  }
  catch_up();
  end_past_meetings(returned, passed);
  if (phase_ != phase::over) {
    stage_ == stage::finished && !has_readers() ? end({}) : change();
  }
}

void run_control::inherit_member(const open_enrolment& returned, const proto::Assignment& last) {
  if (const result<void> added = detail::attempt([&] { members_.add(returned.request); }); !added) {
    returned.call.fail(added.failure());
    return;
  }
  admit(returned.request, returned.call);
  const std::uint64_t node = returned.request.member().node();
  run_members::entry& member = members_.entries().at(node);
  const proto::Standing& standing = returned.request.standing();
  member.is_vetted = standing.has_last() || has_place_in(last, node);
  member.has_started = standing.has_last();
  if (!standing.has_last()) {
    return;
  }
  if (std::ranges::count(trainers_, node) == 0) {
    member.part = role::retired;
    member.leaves = departure::asked;
    return;
  }
  member.part = role::active;
  arrears& owed = arrears_[node] = {{standing.slices().begin(), standing.slices().end()}};
  if (generation_of(returned.request).number() < last.service().generation().number()) {
    owed.admitted.assign(last.admitted().begin(), last.admitted().end());
  }
}

void run_control::end_past_meetings(const std::vector<open_enrolment>& returned, std::int64_t passed) {
  for (const open_enrolment& one : returned) {
    const std::uint64_t node = one.request.member().node();
    const auto open = calls_.find(node);
    if (open == calls_.end() || !open->second.meeting || members_.find(node)->part != role::active ||
        !control_.is_loaded() ||
        (open->second.meeting_number > passed && !one.request.standing().has_gone_back())) {
      continue;
    }
    if (open->second.lacks_state && !one.request.standing().has_gone_back()) {
      end(error{errc::lost_peer,
                "the job's head was lost before the first step, and the trainers have different first "
                "weights; give all the same"});
      return;
    }
    open->second.lacks_state = false;
    std::exchange(open->second.meeting, std::nullopt).value().second.reply(message<proto::LoopState>{});
  }
}

/// Training goes on while the folder is looked through, as it does during a save.
void run_control::take_over_folder() {
  open_folder();
  is_saving_ = true;
  checkpoints_.value()
      .search([slices = slices_] { return slices; })
      .then(
          self_,
          [this](const checkpoint_queue::newest& found) {
            saved_until_ = std::max(saved_until_, found.step.value_or(0));
            is_saving_ = false;
            owes_save_ = true;
            reconsider();
          },
          [this](const error& cause) { end(cause); });
}

/// A trainer that has missed a new deal still waits at the meeting at which that was made.
void run_control::make_up_arrears(std::uint64_t node, proto::Assignment& part, std::vector<int>& hand) {
  const auto owed = arrears_.extract(node);
  if (!owed) {
    return;
  }
  part.mutable_admitted()->Add(owed.mapped().admitted.begin(), owed.mapped().admitted.end());
  hand = dealer_.slices_of(node);
  if (!part.deals_anew() && std::ranges::includes(hand, owed.mapped().slices)) {
    std::erase_if(hand, [&](int slice) { return owed.mapped().slices.contains(slice); });
  } else {
    part.set_deals_anew(true);
  }
}

}  // namespace troupe
