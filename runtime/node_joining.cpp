// Joining a job.

#include <troupe/runtime/address.hpp>
#include <troupe/runtime/links/link_table.hpp>
#include <troupe/runtime/membership/membership.hpp>
#include <troupe/runtime/membership/roster.hpp>
#include <troupe/runtime/messaging/router.hpp>
#include <troupe/runtime/node_core.hpp>
#include <troupe/runtime/os/descriptor_limit.hpp>
#include <troupe/runtime/os/os_environment.hpp>
#include <troupe/runtime/settings/secret.hpp>
#include <troupe/runtime/watch/metrics.hpp>
#include <troupe/runtime/watch/observer.hpp>
#include <troupe/runtime/watch/timeline.hpp>

namespace troupe {
namespace {

using namespace std::chrono_literals;

constexpr duration redial_pause = 100ms;

/// A wrong secret looks like a head that is just ending, or that a flood has made close the connection.
constexpr int max_hang_ups = 3;

/// A node that has tried an address for this long says so.
constexpr duration quiet_dialling = 3s;

}  // namespace

node_core::node_core(std::shared_ptr<environment> home, job_settings job, node_options options)
    : home_{std::move(home)},
      job_{std::move(job)},
      options_{std::move(options)},
      handle_{std::shared_ptr<node_core>{std::shared_ptr<void>{}, this}, false} {
  job_.lane = options_.lane.value_or(job_.lane);
  job_.log = options_.log.value_or(job_.log);
}

node_core::~node_core() = default;

node node_core::start(std::shared_ptr<environment> home, job_settings job, const node_options& options) {
  detail::check_may_block().value();
  node joined{std::make_shared<node_core>(std::move(home), std::move(job), options), true};
  explain_failure([] { return "joining the job"; }, [&] { joined.core_->connect(); });
  return joined;
}

void node_core::start_head() {
  job_settings job = job_;
  job.rank = launcher_rank;
  job.head = true;
  job.label = "membership in rank 0's process";
  // The name may not resolve here yet, or may stand for an address that is only forwarded to this host.
  if (const std::string host = host_of(job.address); !is_numeric(host) && !is_loopback(host)) {
    job.address = make_address(any_host, port_of(job.address));
  }
  const auto head = std::make_shared<node_core>(make_os_environment(), std::move(job),
                                                node_options{.timeout = options_.timeout});
  held_head_.emplace(node{head, true});
  head->connect();
  job_.address = head->job_.address;
}

void node_core::serve_as_head() {
  head_ = self_.node();
  spawn_membership(handle_);
  spawn_registrar(handle_);
  offer_directors(handle_);
  if (!job_.address.empty()) {
    job_.address = links_->listen(job_.address);
    log(log_level::info, "the job is at " + job_.address, "membership");
  }
  self_.set_address(job_.address);
  if (!job_.metrics.empty()) {
    serve_metrics(*this);
  }
  spawn_observer(handle_);  // Last, so that a job that cannot start leaves another's timeline alone.
  if (!job_.trace.empty()) {
    timeline_ = std::make_unique<timeline>(*this);
  }
}

void node_core::connect() {
  if (job_.holds_head && !job_.head) {
    start_head();
  }
  const auto linked = std::make_shared<detail::future_state<void>>(home_);
  {
    const detail::baton_guard guard{home_.get()};
    const process_info process = home_->process();
    self_.set_node(home_->random_number() | 1U);
    self_.set_rank(job_.rank);
    self_.set_pid(process.pid);
    self_.set_host(process.host);
    self_.set_processors(process.processors.id);
    self_.set_label(job_.label);
    if (const std::string warning = process.simulated ? "" : allow_links(job_.size); !warning.empty()) {
      log(log_level::warning, warning, "links");
    }
    caf_ = std::make_unique<caf_host>(*home_, self_.node());
    router_ = std::make_unique<router>(home_, *caf_, handle_, self_, options_);
    links_ = std::make_unique<link_table>(
        *home_, *caf_, self_, job_,
        link_table::handlers{
            .on_open =
                [this](link& opened) {
                  router_->add_peer(opened);
                  if (logs(log_level::debug)) {
                    log(log_level::debug,
                        fmt::format("linked to {} by {}", to_string(opened.peer()), opened.pipe().name()),
                        "links");
                  }
                  check_meshed();
                },
            .on_frame = std::bind_front(&router::on_frame, router_.get()),
            .on_close = std::bind_front(&node_core::on_link_closed, this),
            .on_refusal =
                [this](const error& reason) {
                  log(log_level::info, reason.during("refusing a connection").what(), "links");
                }});
    home_->list_waits = [this] {
      std::vector<std::string> lines = router_->describe_calls();
      links_->parcels().for_each_box([&](const parcel_box& box) { box.list_waits(lines); });
      return lines;
    };
    spawn_agent(handle_);
    if (job_.head) {
      serve_as_head();
      linked->complete({});
    } else {
      linked->await(std::min(job_.connect_timeout, options_.timeout),
                    [this] { return "connecting to " + job_.address; });
      home_->after(
          quiet_dialling,
          [this, linked] {
            if (!linked->ready()) {
              log(log_level::warning, "still trying to reach the job at " + job_.address, "links");
            }
          },
          event_loop::timer_kind::backstop);
      dial_head(linked);
    }
  }
  home_->start();
  future{linked}.get();
  if (job_.rank != launcher_rank) {
    message<proto::Join> request;
    *request.body.mutable_member() = self_;
    request.body.set_size(job_.size);
    const proto::Roster roster = call(handle_, membership_of(handle_), std::move(request)).body;
    const auto is_before = [this](const proto::Member& other) {
      return other.host() == self_.host() && other.rank() < self_.rank();
    };
    job_.local_rank = job_.local_rank.value_or(std::ranges::count_if(roster.members(), is_before));
    link_up(roster);
  }
}

void node_core::keep_dialling(const std::string& address, const dial_function& dial,
                              const std::shared_ptr<detail::future_state<void>>& linked,
                              const std::function<void(link&)>& on_open, int hang_ups) {
  const auto ended = [=, this](link& dialled, const result<void>& outcome) {
    if (outcome) {
      linked->complete(detail::attempt([&] { on_open(dialled); }));
      return;
    }
    const errc code = outcome.failure().code();
    const bool hung_up = dialled.was_greeted() && code == errc::lost_peer;
    const bool may_pass = hung_up                 ? hang_ups < max_hang_ups
                          : dialled.was_greeted() ? code == errc::invalid_state
                                                  : code != errc::not_found || job_.in_kubernetes;
    if (!may_pass || cut_off_) {
      linked->fail(outcome.failure().during("connecting to " + address));
    } else if (!linked->ready()) {
      linked->await(std::nullopt,
                    [=] { return fmt::format("connecting to {} ({})", address, outcome.failure().what()); });
      home_->after(redial_pause, [=, this] {
        if (!linked->ready()) {
          keep_dialling(address, dial, linked, on_open, hang_ups + (hung_up ? 1 : 0));
        }
      });
    }
  };
  if (const result<void> tried = detail::attempt([&] { dial(ended); }); !tried) {
    linked->fail(tried.failure());
  }
}

void node_core::dial_head(const std::shared_ptr<detail::future_state<void>>& linked) {
  keep_dialling(
      job_.address, [this](auto ended) { links_->dial(job_.address, true, std::nullopt, std::move(ended)); },
      linked,
      [this](const link& dialled) {
        head_ = dialled.peer().node();
        if (options_.topology != topology::star && job_.rank != launcher_rank) {
          self_.set_address(listen_as_member(dialled));
        }
        if (dialled.peer_traces()) {
          timeline_ = std::make_unique<timeline>(*this);
        }
      });
}

std::string node_core::listen_as_member(const link& to_head) {
  if (!options_.listen.empty()) {
    return links_->listen(options_.listen);
  }
  // The address by which this node reached the head is the one by which the others can reach it. But if
  // that is loopback and the head listens everywhere, so must this node.
  const std::string head_host = host_of(to_head.peer().address());
  const std::string host =
      is_wildcard(head_host) && is_loopback(to_head.local_host()) ? head_host : to_head.local_host();
  for (int port = job_.ports.first;; ++port) {
    result<std::string> address =
        detail::attempt([&] { return links_->listen(make_address(host, std::to_string(port))); });
    if (address || port == 0) {
      return std::move(address).value();
    }
    if (port == job_.ports.last) {
      throw address.failure().during(
          fmt::format("none of the ports from {} to {} is free", job_.ports.first, port));
    }
  }
}

future<std::uint64_t> node_core::reach(const std::string& address) {
  const auto linked = std::make_shared<detail::future_state<void>>(home_);
  const auto reached = std::make_shared<std::uint64_t>(self_.node());
  if (address.empty()) {
    linked->fail({errc::invalid_argument, "an address is empty; a job of one has none unless it listens"});
  } else if (address == self_.address()) {
    linked->complete({});
  } else if (const link* known = links().link_to(address)) {
    *reached = known->peer().node();
    linked->complete({});
  } else if (const result<void> known_secret = detail::attempt([this] { ensure_secret(job_); });
             !known_secret) {
    linked->fail(known_secret.failure().during("connecting to " + address));
  } else {
    linked->await(std::min(job_.connect_timeout, options_.timeout),
                  [address] { return "connecting to " + address; });
    keep_dialling(
        address, [this, address](auto ended) { links_->visit(address, std::move(ended)); }, linked,
        [reached](const link& dialled) { *reached = dialled.peer().node(); });
  }
  return detail::future_access::transform(future{linked}, [reached](const result<void>& outcome) {
    outcome.value();
    return *reached;
  });
}

void node_core::dial_member(const proto::Member& member, bool as_newcomer) {
  // Within a host no link can fall silent unless a process does, which the head notices.
  const bool pulse = host_of(member.address()) != host_of(self_.address());
  const std::string address = is_wildcard(host_of(member.address()))
                                  ? make_address(host_of(job_.address), port_of(member.address()))
                                  : member.address();
  // Something else may answer at that address, and never say a word.
  const duration limit = std::max<duration>(link::opening_limit, 2 * links_->failure_timeout());
  links_->dial(address, pulse, limit, [=, this](link&, const result<void>& outcome) {
    if (!outcome) {
      on_unreachable(member, outcome.failure().during(address), as_newcomer);
    }
  });
}

void node_core::link_up(const proto::Roster& roster) {
  const auto meshed = std::make_shared<detail::future_state<void>>(home_);
  {
    const detail::baton_guard guard{home_.get()};
    meshed->await(options_.timeout,
                  [this] { return fmt::format("waiting for links to {} members", unlinked_.size()); });
    meshed_ = meshed;
    for (const proto::Member& member : roster.members()) {
      if (cut_off_ || member.node() == self_.node() || links_->is_known(member.node())) {
        continue;
      }
      if (options_.topology == topology::star || member.address().empty()) {
        departed_.emplace(
            member.rank(),
            make_error(errc::invalid_state,
                       "ranks {} and {} have no link, because a node of a star links only to the head",
                       self_.rank(), member.rank()));
        continue;
      }
      unlinked_.insert(member.node());
    }
    for (const proto::Member& member : roster.members()) {
      if (unlinked_.contains(member.node()) && (roster.formed_before() || member.rank() < self_.rank())) {
        dial_member(member, roster.formed_before());
      }
    }
    for (const proto::Departure& absent : roster.absent()) {
      if (!job_.head) {  // Membership has told the head.
        on_dropped(absent);
      }
    }
    check_meshed();
  }
  future{meshed}.get();
}

void node_core::on_unreachable(const proto::Member& member, const error& cause, bool is_newcomer) {
  if (!meshed_) {
    return;
  }
  if (cause.code() != errc::lost_peer) {
    meshed_->fail(cause.during("connecting to " + to_string(member)));
  } else if (is_newcomer) {
    // Its word does not drop a member that is at work. If that is gone, membership says so in time.
    const error failure = cause.during("connecting to " + to_string(member));
    home_->after(links_->failure_timeout(), [this, id = member.node(), failure] {
      if (meshed_ && unlinked_.contains(id)) {
        meshed_->fail(failure);
      }
    });
    return;
  }
  proto::Departure departure;
  *departure.mutable_member() = member;
  departure.set_reason(fmt::format("rank {} cannot reach it: {}", self_.rank(), cause.what()));
  links_->ban(member.node(), cause);
  if (!is_newcomer) {
    log(log_level::warning, cause.during("cannot reach " + to_string(member)).what(), "links");
    report(std::move(departure));
  }
  check_meshed();
}

void node_core::check_meshed() {
  std::erase_if(unlinked_, [this](std::uint64_t member) { return links_->is_known(member); });
  if (meshed_ && (cut_off_ || unlinked_.empty())) {
    std::exchange(meshed_, nullptr)->complete(cut_off_ ? *cut_off_ : result<void>{});
  }
}

}  // namespace troupe
