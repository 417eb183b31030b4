// A node's view of its job while it runs. node_joining.cpp and node_leaving.cpp have the rest.

#include <troupe/runtime/links/link_table.hpp>
#include <troupe/runtime/membership/membership.hpp>
#include <troupe/runtime/membership/roster.hpp>
#include <troupe/runtime/messaging/router.hpp>
#include <troupe/runtime/node_core.hpp>
#include <troupe/runtime/watch/log.hpp>
#include <troupe/runtime/watch/timeline.hpp>

namespace troupe {

node_core& node_core::of(const node& handle) {
  if (!handle.core_) {
    fail(errc::invalid_state, "this node has been moved from");
  }
  return *handle.core_;
}

router& node_core::messaging() const {
  if (!router_) {
    throw gone();
  }
  return *router_;
}

link_table& node_core::links() const {
  std::ignore = messaging();
  return *links_;
}

std::map<int, proto::Member> node_core::members() const {
  std::ignore = messaging();
  std::map<int, proto::Member> all{{self_.rank(), self_}};
  for (const auto& [id, connection] : links_->open_links()) {
    all.emplace(connection->peer().rank(), connection->peer());
  }
  all.erase(launcher_rank);
  return all;
}

const link* node_core::link_to(int rank) const {
  const std::uint64_t id = node_of_rank(rank).value();
  return id == self_.node() ? nullptr : links_->open_links().at(id);
}

result<std::uint64_t> node_core::node_of_rank(int rank) const {
  std::ignore = messaging();
  if (rank == self_.rank()) {
    return self_.node();
  }
  for (const auto& [id, connection] : links_->open_links()) {
    if (connection->peer().rank() == rank) {
      return id;
    }
  }
  const auto departed = departed_.find(rank);
  return departed != departed_.end()
             ? departed->second
             : make_error(errc::not_found, "rank {} is not in this job of {}", rank, job_.size);
}

array node_core::allocate_shared(array_spec spec) {
  std::ignore = messaging();
  const auto shares = [](const auto& entry) { return entry.second->shares_memory(); };
  const bool useful =
      std::ranges::any_of(links_->open_links(), shares) || std::ranges::any_of(links_->guest_links(), shares);
  return useful ? links_->segments().allocate(std::move(spec)) : array::zeros(std::move(spec));
}

future<std::vector<std::string>> node_core::gather(const std::string& key, std::string value,
                                                   bool survivors) {
  message<proto::Gather> request;
  request.body.set_node(self_.node());
  request.body.set_key(key);
  request.body.set_value(std::move(value));
  request.body.set_survivors(survivors);
  return detail::future_access::transform(
      detail::typed_call(handle_, membership_of(handle_), std::move(request),
                         survivors ? detail::patience::unlimited : detail::patience::node_timeout),
      [](result<message<proto::Gathered>> gathered) {
        auto& values = *gathered.value().body.mutable_values();
        return std::vector<std::string>(std::make_move_iterator(values.begin()),
                                        std::make_move_iterator(values.end()));
      });
}

void node_core::report(proto::Departure departure) {
  if (!cut_off_) {
    departure.set_reporter(self_.node());
    send(handle_, membership_of(handle_), message<proto::Departure>{std::move(departure)});
  }
}

void node_core::report_exit(int rank, std::int64_t pid, const std::string& how) {
  proto::Departure departure;
  departure.mutable_member()->set_rank(rank);
  departure.mutable_member()->set_pid(pid);
  departure.mutable_member()->set_host(self_.host());
  departure.set_reason(how);
  const node_access guard{handle_};
  report(std::move(departure));
}

proto::Departures node_core::departures() {
  {
    // The last reports of processes that have ended may still be on their way.
    const node_access guard{handle_};
    home_->wait_at_most(std::chrono::seconds{1}, [this] { return links_->open_links().empty(); });
  }
  return call(handle_, membership_of(handle_), message<proto::ListDepartures>{}).body;
}

proto::Reserved node_core::reserve_ranks(proto::Reserve request) {
  *request.mutable_launcher() = self_;
  return call(handle_, membership_of(handle_), message<proto::Reserve>{std::move(request)}).body;
}

void node_core::log(log_level level, std::string_view text, std::string_view actor) const {
  if (logs(level)) {
    const bool may_be_actor = actor.empty() && environment::held() == home_.get() && router_;
    write_log(level, job_.rank, may_be_actor ? router_->running_name() : actor, text);
  }
}

void node_core::linger(future<void> until) {
  ++lingering_;
  detail::future_access::when_ready(std::move(until), [this](const result<void>&) { --lingering_; });
}

void node_core::report_recovery(int rank) {
  message<proto::Recovered> notice;
  notice.body.set_rank(rank);
  send(handle_, membership_of(handle_), std::move(notice));
}

void node_core::on_link_closed(link& closed, const error& reason) {
  if (closed.is_guest()) {
    if (on_guest_gone) {
      on_guest_gone(closed.peer_left());
    }
    router_->remove_peer(
        closed, cut_off_.value_or(make_error(errc::lost_peer, "the link to pid {} on host {} has ended: {}",
                                             closed.peer().pid(), closed.peer().host(), reason.what())));
    return;
  }
  proto::Departure departure;
  *departure.mutable_member() = closed.peer();
  departure.set_left(closed.peer_left());
  departure.set_reason(reason.what());
  departure.set_silent(reason.code() == errc::timed_out);
  const error cause = cut_off_.value_or(closed.was_dismissed() ? reason : describe(departure));
  departed_.insert_or_assign(closed.peer().rank(), cause);

  const bool head_gone = closed.peer().node() == head_ && !cut_off_;
  if (head_gone) {
    cut_off_ = cause;
    head_fell_silent_ = departure.silent();
  } else if (job_.head || !departure.left()) {
    report(departure);
  }
  router_->remove_peer(closed, cause);
  if (!departure.left()) {
    links_->parcels().for_each_box([&](parcel_box& box) { box.on_link_lost(closed.peer().node(), cause); });
  }
  if (head_gone) {
    links_->close(cause);
    for (const auto& watcher : std::exchange(loss_watchers_, {})) {
      watcher->fail(cause);
    }
  }
  check_meshed();
}

void node_core::on_dropped(const proto::Departure& departure) {
  const error cause = describe(departure);
  ++members_lost_;
  log(job_.head ? log_level::info : log_level::debug, cause.what());
  if (timeline* recorder = home_->recorder; recorder != nullptr && job_.head) {
    const time_point now = home_->now();
    recorder->add("membership", cause.what(), now, now);
  }
  if (link* route = links_->link_to(departure.member().node()); route != nullptr && job_.head) {
    route->dismiss(make_error(errc::lost_peer, "the job has dropped this node: {}", departure.reason()));
  }
  links_->ban(departure.member().node(), {errc::lost_peer, departure.reason()});
  departed_.insert_or_assign(departure.member().rank(), cause);
  if (on_drop) {
    on_drop(departure);
  }
  check_meshed();

  loss lost{departure.member().rank(), cause.what()};
  std::erase_if(loss_watchers_,
                [](const auto& watcher) { return watcher->ready(); });  // Cancelled or timed out.
  if (loss_watchers_.empty()) {
    losses_.push_back(std::move(lost));
  } else {
    const auto watcher = std::move(loss_watchers_.front());
    loss_watchers_.pop_front();
    watcher->complete(std::move(lost));
  }
}

future<loss> node_core::next_loss() {
  const auto state = std::make_shared<detail::future_state<loss>>(home_);
  if (!losses_.empty()) {
    state->complete(std::move(losses_.front()));
    losses_.pop_front();
  } else if (cut_off_) {
    state->fail(*cut_off_);
  } else {
    std::erase_if(loss_watchers_, [](const auto& watcher) { return watcher->ready(); });
    loss_watchers_.push_back(state);
  }
  return future{state};
}

}  // namespace troupe
