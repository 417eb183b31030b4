// Joining a job, and leaving it.

#include <troupe/runtime/links/link_table.hpp>
#include <troupe/runtime/membership/membership.hpp>
#include <troupe/runtime/membership/roster.hpp>
#include <troupe/runtime/messaging/router.hpp>
#include <troupe/runtime/node_core.hpp>

namespace troupe {
namespace {

using namespace std::chrono_literals;

constexpr duration redial_pause = 100ms;

/// How long a node that does not listen yet is tried for.
constexpr duration dial_patience = 60s;

/// How long a leaving node waits for its peers to take its last messages.
constexpr duration goodbye_limit = 10s;

bool is_wildcard(const std::string& address) {
  return host_of(address) == "0.0.0.0" || host_of(address) == "[::]";
}

}  // namespace

node_core::node_core(std::shared_ptr<environment> home, job_settings job, node_options options)
    : home_{std::move(home)},
      job_{std::move(job)},
      options_{std::move(options)},
      handle_{std::shared_ptr<node_core>{std::shared_ptr<void>{}, this}, false} {}

node_core::~node_core() = default;

node node_core::start(std::shared_ptr<environment> home, job_settings job, const node_options& options) {
  detail::check_may_block().value();
  node joined{std::make_shared<node_core>(std::move(home), std::move(job), options), true};
  explain_failure([] { return "joining the job"; }, [&] { joined.core_->connect(); });
  return joined;
}

void node_core::connect() {
  const auto linked = std::make_shared<detail::future_state<void>>(home_);
  {
    const detail::baton_guard guard{home_.get()};
    const process_info process = home_->process();
    self_.set_node(home_->random_number() | 1U);
    self_.set_rank(job_.rank);
    self_.set_pid(process.pid);
    self_.set_host(process.host);
    caf_ = std::make_unique<caf_host>(*home_, self_.node());
    router_ = std::make_unique<router>(home_, *caf_, handle_, self_, options_);
    links_ = std::make_unique<link_table>(
        *home_, *caf_, self_, job_.secret, options_.lane.value_or(job_.lane), job_.failure_timeout,
        link_table::handlers{.on_open =
                                 [this](link& opened) {
                                   router_->add_peer(opened);
                                   check_meshed();
                                 },
                             .on_frame = std::bind_front(&router::on_frame, router_.get()),
                             .on_close = std::bind_front(&node_core::on_link_closed, this)});
    home_->list_waits = [this] {
      std::vector<std::string> lines = router_->describe_calls();
      links_->parcels().for_each_box([&](const parcel_box& box) { box.list_waits(lines); });
      return lines;
    };
    spawn_agent(handle_);
    if (job_.head) {
      head_ = self_.node();
      spawn_membership(handle_, job_.size);
      spawn_registrar(handle_);
      offer_directors(handle_);
      job_.address = job_.address.empty() ? "" : links_->listen(job_.address);
      self_.set_address(job_.address);
      linked->complete({});
    } else {
      linked->await(std::min(dial_patience, options_.timeout),
                    [this] { return "connecting to " + job_.address; });
      dial_head(linked);
    }
  }
  home_->start();
  future{linked}.get();
  if (job_.rank != launcher_rank) {
    message<proto::Join> request;
    *request.body.mutable_member() = self_;
    request.body.set_size(job_.size);
    link_up(call(handle_, membership_of(handle_), std::move(request)).body);
  }
}

void node_core::keep_dialling(const std::string& address, const dial_function& dial,
                              const std::shared_ptr<detail::future_state<void>>& linked,
                              const std::function<void(link&)>& on_open) {
  const auto ended = [=, this](link& dialled, const result<void>& outcome) {
    if (outcome) {
      linked->complete(detail::attempt([&] { on_open(dialled); }));
    } else if (dialled.was_greeted() || cut_off_) {
      linked->fail(outcome.failure().during("connecting to " + address));
    } else if (!linked->ready()) {
      linked->await(std::nullopt,
                    [=] { return fmt::format("connecting to {} ({})", address, outcome.failure().what()); });
      home_->after(redial_pause, [=, this] {
        if (!linked->ready()) {
          keep_dialling(address, dial, linked, on_open);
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
      job_.address, [this](auto ended) { links_->dial(job_.address, true, std::move(ended)); }, linked,
      [this](const link& dialled) {
        head_ = dialled.peer().node();
        // The address by which this node reached the head is the one by which the others can reach it.
        // But on the host of a head that listens everywhere, so does the member.
        const std::string own_host = is_wildcard(job_.address) ? host_of(job_.address) : dialled.local_host();
        if (options_.topology != topology::star && job_.rank != launcher_rank) {
          self_.set_address(links_->listen(options_.listen.empty() ? own_host + ":0" : options_.listen));
        }
      });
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
  } else if (job_.secret.empty()) {
    linked->fail(make_error(
        errc::invalid_argument,
        "connecting to {} needs its secret; set TROUPE_TOKEN, or the node's option 'secret'", address));
  } else {
    linked->await(std::min(dial_patience, options_.timeout),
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
        // Within a host no link can fall silent unless a process does, which the head notices.
        const bool pulse = host_of(member.address()) != host_of(self_.address());
        const std::string address =
            is_wildcard(member.address())
                ? host_of(job_.address) + member.address().substr(member.address().rfind(':'))
                : member.address();
        links_->dial(address, pulse,
                     [this, member, late = roster.formed_before()](link&, const result<void>& outcome) {
                       if (!outcome) {
                         on_unreachable(member, outcome.failure(), late);
                       }
                     });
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
    meshed_->fail(cause);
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

void node_core::close_boxes() {
  if (links_) {
    links_->parcels().for_each_box([](parcel_box& box) { box.leave(); });
  }
}

void node_core::say_goodbye() {
  {
    const detail::baton_guard guard{home_.get()};
    home_->wait_until([this] { return lingering_ == 0; });
  }
  // Before anything else, so that membership knows who went first when others fail for want of this node.
  message<proto::Departure> notice;
  notice.body.set_reporter(self_.node());
  *notice.body.mutable_member() = self_;
  notice.body.set_left(true);
  std::ignore = call_async(handle_, membership_of(handle_), std::move(notice)).within(goodbye_limit).wait();

  const detail::baton_guard guard{home_.get()};
  const auto alone = [this] { return links_->open_links().empty(); };
  close_boxes();
  router_->stop_actors(router::first_free_number);
  home_->wait_until([this] { return !router_->has_actors(router::first_free_number); });
  if (job_.head && job_.rank != launcher_rank && std::uncaught_exceptions() == 0) {
    home_->wait_until(alone);  // The others need membership for as long as they run.
  }
  cut_off_ = gone();
  links_->close(gone(), &link::is_open);
  proto::Frame goodbye;
  goodbye.set_kind(proto::Frame::GOODBYE);
  for (const auto* open : {&links_->open_links(), &links_->guest_links()}) {
    for (const auto& [peer, connection] : *open) {
      connection->send(goodbye);
    }
  }
  home_->wait_at_most(goodbye_limit, [&] { return alone() && links_->guest_links().empty(); });
}

void node_core::leave() noexcept {
  // A simulation ends a wait with an exception when it crashes the node.
  if (links_ && !home_->halted()) {
    std::ignore = detail::attempt([this] { say_goodbye(); });
  }
  std::ignore = detail::attempt([this] {
    close_links();
    home_->stop();
  });
  release();
}

void node_core::close_links() {
  const detail::baton_guard guard{home_.get()};
  cut_off_ = gone();
  if (links_) {
    links_->close(gone());
  }
}

void node_core::release() {
  const detail::baton_guard guard{home_.get()};
  const auto drain = [this] {
    while (home_->loop().ready_tasks() > 0) {
      home_->loop().run_task();
    }
  };
  close_boxes();
  if (router_) {
    router_->stop_actors(0);
    drain();
    router_->fail_all_calls(gone());
  }
  for (const auto& watcher : std::exchange(loss_watchers_, {})) {
    watcher->fail(gone());
  }
  drain();
  home_->list_waits = nullptr;
  services_.clear();
  router_.reset();
  links_.reset();
  caf_.reset();
  home_->loop().clear_timers();
}

}  // namespace troupe
