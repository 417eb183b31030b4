#include <troupe/runtime/links/address.hpp>
#include <troupe/runtime/links/link_table.hpp>
#include <troupe/runtime/membership/membership.hpp>
#include <troupe/runtime/node/head_finding.hpp>
#include <troupe/runtime/node/joiner.hpp>
#include <troupe/runtime/node/loss_tracker.hpp>
#include <troupe/runtime/node/node_core.hpp>
#include <troupe/runtime/settings/secret.hpp>

namespace troupe {
namespace {

using namespace std::chrono_literals;

constexpr duration redial_pause = 100ms;

/// A wrong secret looks like a head that is just ending, or that a flood has made close the connection.
constexpr int max_hang_ups = 3;

/// A node that has tried an address for this long says so.
constexpr duration quiet_dialling = 3s;

/// How often a node that lacks links asks who has left.
constexpr duration longest_asking_pause = 1s;

}  // namespace

void joiner::listen_as_head() {
  std::string& address = job_.settings_.address;
  if (!address.empty()) {
    address = job_.settings_.heritage ? listen_as_successor() : core_.links().listen(address);
    core_.log(log_level::info, "the job is at " + address, "membership");
  }
  job_.self_.set_address(address);
}

future<void> joiner::dial_head() {
  const std::string& address = job_.settings_.address;
  const event_loop::timer reminder = core_.loop()->after(
      quiet_dialling,
      [this, address] {
        core_.log(log_level::warning, "still trying to reach the job at " + address, "links");
      },
      event_loop::timer_kind::backstop);
  const auto on_open = [this](const link& dialled) {
    job_.head_ = dialled.peer().node();
    // The address by which this node reached the head is the one by which the others can reach it. But if
    // that is loopback and the head listens everywhere, so must this node.
    const std::string head_host = host_of(dialled.peer().address());
    own_host_ = is_wildcard(head_host) && is_loopback(dialled.terms().local_host)
                    ? head_host
                    : dialled.terms().local_host;
    if (core_.options().topology != topology::star && job_.settings_.rank != launcher_rank &&
        job_.self_.address().empty()) {
      job_.self_.set_address(listen_as_member());
    }
    if (dialled.terms().peer_traces) {
      core_.start_tracing();
    }
  };
  return connect({.address = address, .heartbeats = true}, on_open)
      .then_result([this, reminder](const auto& head) {
        core_.loop()->loop().cancel(reminder);
        std::ignore = head.value();
      });
}

future<void> joiner::dial_next_head() {
  const promise<> linked{core_.handle()};
  core_.links().dial({.address = job_.settings_.address, .heartbeats = true}, job_.failure_timeout(),
                     [this, linked](const link_table::dial_outcome& outcome) {
                       link* const* dialled = std::get_if<link*>(&outcome);
                       if (dialled == nullptr) {
                         linked.complete(std::get<setup_failure>(outcome).reason);
                         return;
                       }
                       job_.head_ = (*dialled)->peer().node();
                       linked.complete();
                     });
  return linked.get_future();
}

proto::Roster joiner::ask_to_join(bool is_heir) {
  message<proto::Join> request;
  *request.body.mutable_member() = job_.self_;
  request.body.set_size(job_.settings_.size);
  request.body.set_is_heir(is_heir);
  future<message<proto::Roster>> answer;
  {
    const node_lock lock{core_.handle()};
    // Before any later notice from membership.
    answer = call_async(core_.handle(), membership_of(core_.handle()), std::move(request))
                 .then([this](message<proto::Roster> all) {
                   job_.set_log(all.body.log());
                   job_.note_barriers(all.body.barriers());
                   return all;
                 });
  }
  return answer.get().body;
}

void joiner::stand_by() {
  const proto::Roster roster = ask_to_join(true);
  const node_lock lock{core_.handle()};
  core_.losses().catch_up(roster, true);
  has_joined_ = true;
}

/// The head that it names may have been lost since. The next one will then leave its own address there.
std::string joiner::await_living_head(std::string address, bool is_heir) {
  node& home = core_.handle();
  const time_point start = home.now();
  while (probe(home, address, job_.failure_timeout()) != probe_result::answers &&
         home.now() - start < job_.settings_.connect_timeout) {
    home.sleep(redial_pause);
    address = ask_to_join(is_heir).moved_to();
  }
  return address;
}

void joiner::follow_redirection(const std::string& address) {
  future<void> linked;
  {
    const node_lock lock{core_.handle()};
    if (link* first = core_.links().link_to(std::exchange(job_.head_, 0))) {
      first->say_goodbye();
    }
    job_.settings_.address = address;
    job_.settings_.holds_head = false;
    linked = dial_head();
  }
  linked.get();
}

void joiner::enter_job() {
  const proto::Member& self = job_.self_;
  const bool is_heir = !job_.settings_.head && !job_.settings_.has_launcher && !self.address().empty();
  proto::Roster roster = ask_to_join(is_heir);
  if (!roster.moved_to().empty()) {
    follow_redirection(await_living_head(roster.moved_to(), is_heir));
    roster = ask_to_join(is_heir);
  }
  const auto is_before = [&](const proto::Member& other) {
    return other.host() == self.host() && other.rank() < self.rank();
  };
  job_.settings_.local_rank =
      job_.settings_.local_rank.value_or(std::ranges::count_if(roster.members(), is_before));
  link_up(roster);
}

future<std::uint64_t> joiner::reach(const std::string& address) {
  if (address.empty()) {
    return ready_future<std::uint64_t>(
        error{errc::invalid_argument, "an address is empty; a job of one has none unless it listens"});
  }
  if (address == job_.self_.address()) {
    return ready_future<std::uint64_t>(job_.self_.node());
  }
  if (const link* known = core_.links().link_at(address)) {
    return ready_future<std::uint64_t>(known->peer().node());
  }
  if (const result<void> has_secret = detail::attempt([this] { ensure_secret(job_.settings_); });
      !has_secret) {
    return ready_future<std::uint64_t>(has_secret.failure().during("connecting to " + address));
  }
  return connect({.address = address, .guest = true}, [](const link&) {});
}

future<std::uint64_t> joiner::connect(const link_setup::dial_options& options,
                                      const std::function<void(link&)>& on_open) {
  const auto linked = std::make_shared<detail::future_state<std::uint64_t>>(core_.loop());
  linked->await(std::min(job_.settings_.connect_timeout, core_.options().timeout),
                [address = options.address] { return "connecting to " + address; });
  keep_dialling(options, on_open, linked, 0);
  return future{linked};
}

void joiner::keep_dialling(const link_setup::dial_options& options, const std::function<void(link&)>& on_open,
                           const linking& linked, int hang_ups) {
  const auto ended = [=, this](const link_table::dial_outcome& outcome) {
    if (link* const* dialled = std::get_if<link*>(&outcome)) {
      linked->complete(detail::attempt([&] {
        on_open(**dialled);
        return (*dialled)->peer().node();
      }));
      return;
    }
    const auto& failure = std::get<setup_failure>(outcome);
    const errc code = failure.reason.code();
    const bool hung_up = failure.was_greeted && code == errc::lost_peer;
    const bool may_pass = hung_up               ? hang_ups < max_hang_ups
                          : failure.was_greeted ? code == errc::invalid_state
                                                : code != errc::not_found || job_.settings_.in_kubernetes;
    if (!may_pass || job_.cut_off_) {
      linked->fail(failure.reason.during("connecting to " + options.address));
    } else if (!linked->ready()) {
      linked->await(std::nullopt, [=] {
        return fmt::format("connecting to {} ({})", options.address, failure.reason.what());
      });
      core_.loop()->after(redial_pause, [=, this] {
        if (!linked->ready()) {
          keep_dialling(options, on_open, linked, hang_ups + (hung_up ? 1 : 0));
        }
      });
    }
  };
  if (const result<void> tried = detail::attempt([&] { core_.links().dial(options, std::nullopt, ended); });
      !tried) {
    linked->fail(tried.failure());
  }
}

std::string joiner::listen_as_member() {
  return core_.options().listen.empty() ? listen_in_range(own_host_)
                                        : core_.links().listen(core_.options().listen);
}

/// A firewall is most likely to let the last head's port through, and else those of the members.
std::string joiner::listen_as_successor() {
  const std::string& address = job_.settings_.address;
  if (result<std::string> same = detail::attempt([&] { return core_.links().listen(address); })) {
    return std::move(same).value();
  }
  result<std::string> spare = detail::attempt([&] { return listen_in_range(host_of(address)); });
  return spare ? std::move(spare).value() : core_.links().listen(make_address(host_of(address), "0"));
}

std::string joiner::listen_in_range(const std::string& host) {
  for (int port = job_.settings_.ports.first;; ++port) {
    result<std::string> address =
        detail::attempt([&] { return core_.links().listen(make_address(host, std::to_string(port))); });
    if (address || port == 0) {
      return std::move(address).value();
    }
    if (port == job_.settings_.ports.last) {
      throw address.failure().during(
          fmt::format("none of the ports from {} to {} is free", job_.settings_.ports.first, port));
    }
  }
}

void joiner::dial_member(const proto::Member& member, int stripes, bool as_newcomer) {
  // Within a host no link can fall silent unless a process does, which the head notices.
  const bool heartbeats = host_of(member.address()) != host_of(job_.self_.address());
  const std::string address = is_wildcard(host_of(member.address()))
                                  ? make_address(host_of(job_.settings_.address), port_of(member.address()))
                                  : member.address();
  // Something else may answer at that address, and never say a word.
  const duration limit =
      2 * std::clamp(core_.links().failure_timeout(), link_setup::usual_limit / 2, duration::max() / 4);
  const bool uses_tcp = heartbeats || job_.settings_.lane == lane_choice::tcp;
  core_.links().dial({.address = address, .heartbeats = heartbeats, .stripes = uses_tcp ? stripes : 1}, limit,
                     [=, this](const link_table::dial_outcome& outcome) {
                       if (const auto* failure = std::get_if<setup_failure>(&outcome)) {
                         on_unreachable(member, failure->reason.during(address), as_newcomer);
                       }
                     });
}

void joiner::link_up(const proto::Roster& roster) {
  const auto all_linked = std::make_shared<detail::future_state<void>>(core_.loop());
  {
    const node_lock lock{core_.handle()};
    all_linked->await(core_.options().timeout,
                      [this] { return fmt::format("waiting for links to {} members", unlinked_.size()); });
    all_linked_ = all_linked;
    const int share = share_of(core_.loop()->process().processors, job_.self_, roster.members());
    core_.links().set_lane_threads(job_.settings_.lane_threads_with(share));
    for (const proto::Member& member : roster.members()) {
      if (job_.cut_off_ || member.node() == job_.self_.node() || core_.links().is_known(member.node())) {
        continue;
      }
      if (core_.options().topology == topology::star || member.address().empty()) {
        job_.absent_.emplace(
            member.rank(),
            make_error(errc::invalid_state,
                       "ranks {} and {} have no link, because a node of a star links only to the head",
                       job_.self_.rank(), member.rank()));
        continue;
      }
      unlinked_.insert(member.node());
    }
    for (const proto::Member& member : roster.members()) {
      if (unlinked_.contains(member.node()) &&
          (roster.formed_before() || member.rank() < job_.self_.rank())) {
        dial_member(member, core_.links().stripes_among(roster.members_size() - 1), roster.formed_before());
      }
    }
    for (const proto::Departure& absent : roster.absent()) {
      if (!job_.settings_.head) {  // Membership has told the head.
        core_.losses().on_dropped(absent);
      }
    }
    core_.losses().catch_up(roster, true);
    has_joined_ = true;
    ask_later_who_has_left();
    check_linked();
  }
  future{all_linked}.get();
}

/// Membership announces losses only. A member that leaves says goodbye itself, on the links that it has.
void joiner::ask_later_who_has_left() {
  next_asking_ = core_.loop()->after(std::min(longest_asking_pause, job_.failure_timeout() / 4), [this] {
    call_membership(core_.handle(), message<proto::ListDepartures>{})
        .on_ready([this](const result<message<proto::Departures>>& all) {
          if (all && all_linked_) {
            ask_later_who_has_left();
            stop_waiting_for_leavers(all.value().body);
          }
        });
  });
}

void joiner::stop_waiting_for_leavers(const proto::Departures& all) {
  if (core_.links().is_connecting()) {  // That link may yet bring a leaver's last messages.
    return;
  }
  for (const proto::Departure& gone : all.departures()) {
    if (gone.left() && unlinked_.contains(gone.member().node())) {
      core_.links().ban(gone.member().node(), describe(gone));
      job_.set_absent(gone.member().rank(), describe(gone));
    }
  }
  check_linked();
}

void joiner::on_unreachable(const proto::Member& member, const error& cause, bool is_newcomer) {
  if (!all_linked_) {
    return;
  }
  if (cause.code() != errc::lost_peer) {
    all_linked_->fail(cause.during("connecting to " + to_string(member)));
  } else if (is_newcomer) {
    // Its word does not drop a member that is at work. If that is gone, membership says so in time.
    const error failure = cause.during("connecting to " + to_string(member));
    core_.loop()->after(core_.links().failure_timeout(), [this, id = member.node(), failure] {
      if (all_linked_ && unlinked_.contains(id)) {
        all_linked_->fail(failure);
      }
    });
    return;
  }
  proto::Departure departure;
  *departure.mutable_member() = member;
  departure.set_reason(fmt::format("rank {} cannot reach it: {}", job_.self_.rank(), cause.what()));
  core_.links().ban(member.node(), cause);
  if (!is_newcomer) {
    core_.log(log_level::warning, cause.during("cannot reach " + to_string(member)).what(), "links");
    core_.losses().report(std::move(departure));
  }
  check_linked();
}

void joiner::check_linked() {
  std::erase_if(unlinked_, [this](std::uint64_t member) { return core_.links().is_known(member); });
  if (all_linked_ && (job_.cut_off_ || unlinked_.empty())) {
    core_.loop()->loop().cancel(next_asking_);
    std::exchange(all_linked_, nullptr)->complete(job_.cut_off_ ? *job_.cut_off_ : result<void>{});
  }
}

}  // namespace troupe
