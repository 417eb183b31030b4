#include <troupe/runtime/links/link_table.hpp>
#include <troupe/runtime/membership/membership.hpp>
#include <troupe/runtime/messaging/router.hpp>
#include <troupe/runtime/node/joiner.hpp>
#include <troupe/runtime/node/loss_tracker.hpp>
#include <troupe/runtime/node/node_core.hpp>
#include <troupe/runtime/node/succession.hpp>
#include <troupe/runtime/watch/timeline.hpp>

namespace troupe {

namespace {

/// A launcher knows no node ids.
bool is_same(const proto::Member& reported, const proto::Member& member) {
  return reported.node() != 0 ? reported.node() == member.node()
                              : reported.rank() == member.rank() && reported.pid() == member.pid();
}

}  // namespace

void loss_tracker::report(proto::Departure departure) {
  if (!core_.job().cut_off()) {
    departure.set_reporter(core_.job().self().node());
    witnessed_.push_back(departure);
    send(core_.handle(), membership_of(core_.handle()), message<proto::Departure>{std::move(departure)});
  }
}

void loss_tracker::repeat_reports(const proto::JobRecord& record) {
  for (const proto::Departure& seen : std::exchange(witnessed_, {})) {
    if (std::ranges::any_of(record.members(),
                            [&](const proto::Member& one) { return is_same(seen.member(), one); })) {
      report(seen);
    }
  }
}

void loss_tracker::catch_up(const proto::Roster& roster, bool has_just_joined) {
  for (const proto::Departure& departure : roster.departures()) {
    if (has_just_joined) {
      announced_.insert(departure.member().node());
    } else if (!departure.left() && departure.member().node() != 0) {
      on_dropped(departure);
    }
  }
}

void loss_tracker::cut_off(const error& cause) {
  core_.job().set_cut_off(cause);
  core_.heads().fail_waiters(cause);
  core_.links().close(cause);
  fail_watchers(cause);
}

void loss_tracker::on_link_closed(link& closed, const link_end& end) {
  job_view& job = core_.job();
  const bool has_left = end.how == link_end::kind::peer_left;
  if (closed.is_guest()) {
    on_guest_gone_(has_left);
    core_.messaging().network().disconnect(
        closed,
        job.cut_off().value_or(make_error(errc::lost_peer, "the link to pid {} on host {} has ended: {}",
                                          closed.peer().pid(), closed.peer().host(), end.reason.what())));
    return;
  }
  proto::Departure departure;
  *departure.mutable_member() = closed.peer();
  departure.set_left(has_left);
  departure.set_reason(end.reason.what());
  departure.set_silent(end.reason.code() == errc::timed_out);
  const error cause =
      job.cut_off().value_or(end.how == link_end::kind::dismissed ? end.reason : describe(departure));
  job.set_absent(closed.peer().rank(), cause);

  const bool is_head = closed.peer().node() == job.head() && !job.cut_off();
  const bool head_gone =
      is_head && (end.how == link_end::kind::dismissed || !core_.heads().on_head_lost(cause));
  if (head_gone) {
    job.set_cut_off(cause);
    head_fell_silent_ = departure.silent();
    head_has_left_ = has_left;
  } else if (!is_head && (job.settings().head || !has_left || core_.heads().is_headless())) {
    report(departure);
  } else if (!is_head) {  // It has told the head, which may be lost before it has recorded that.
    witnessed_.push_back(departure);
  }
  core_.messaging().network().disconnect(closed, cause);
  if (!has_left) {
    core_.links().parcels().for_each_box(
        [&](parcel_box& box) { box.on_link_lost(closed.peer().node(), cause); });
  }
  if (head_gone) {
    cut_off(cause);
  }
  core_.joining().check_linked();
}

void loss_tracker::on_dropped(const proto::Departure& departure) {
  if (!announced_.insert(departure.member().node()).second && departure.member().node() != 0) {
    return;
  }
  const error cause = describe(departure);
  const bool is_head = core_.job().settings().head;
  ++members_lost_;
  core_.log(is_head ? log_level::info : log_level::debug, cause.what());
  if (timeline* recorder = core_.loop()->recorder; recorder != nullptr && is_head) {
    const time_point now = core_.loop()->now();
    recorder->add("membership", cause.what(), now, now);
  }
  if (link* route = core_.links().link_to(departure.member().node()); route != nullptr && is_head) {
    route->say_goodbye(make_error(errc::lost_peer, "the job has dropped this node: {}", departure.reason()));
  }
  core_.links().ban(departure.member().node(), {errc::lost_peer, departure.reason()});
  std::erase_if(witnessed_,
                [&](const proto::Departure& seen) { return is_same(seen.member(), departure.member()); });
  core_.job().set_absent(departure.member().rank(), cause);
  on_drop_(departure);
  core_.joining().check_linked();

  loss lost{departure.member().rank(), cause.what()};
  forget_ended_watchers();
  if (watchers_.empty()) {
    untold_.push_back(std::move(lost));
  } else {
    const auto watcher = std::move(watchers_.front());
    watchers_.pop_front();
    watcher->complete(std::move(lost));
  }
}

/// Those that were cancelled, or have timed out.
void loss_tracker::forget_ended_watchers() {
  std::erase_if(watchers_, [](const auto& watcher) { return watcher->ready(); });
}

future<loss> loss_tracker::next_loss() {
  const auto state = std::make_shared<detail::future_state<loss>>(core_.loop());
  if (!untold_.empty()) {
    state->complete(std::move(untold_.front()));
    untold_.pop_front();
  } else if (const std::optional<error>& cause = core_.job().cut_off()) {
    state->fail(*cause);
  } else {
    forget_ended_watchers();
    watchers_.push_back(state);
  }
  return future{state};
}

void loss_tracker::fail_watchers(const error& cause) {
  for (const auto& watcher : std::exchange(watchers_, {})) {
    watcher->fail(cause);
  }
}

}  // namespace troupe
