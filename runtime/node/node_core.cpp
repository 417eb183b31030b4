#include <troupe/runtime/links/link_table.hpp>
#include <troupe/runtime/loop/interruption.hpp>
#include <troupe/runtime/membership/membership.hpp>
#include <troupe/runtime/membership/offer_table.hpp>
#include <troupe/runtime/messaging/local_actor.hpp>
#include <troupe/runtime/messaging/names.hpp>
#include <troupe/runtime/messaging/router.hpp>
#include <troupe/runtime/node/joiner.hpp>
#include <troupe/runtime/node/loss_tracker.hpp>
#include <troupe/runtime/node/node_core.hpp>
#include <troupe/runtime/node/succession.hpp>
#include <troupe/runtime/os/descriptor_limit.hpp>
#include <troupe/runtime/watch/log.hpp>
#include <troupe/runtime/watch/metrics.hpp>
#include <troupe/runtime/watch/node_status.hpp>
#include <troupe/runtime/watch/observer.hpp>
#include <troupe/runtime/watch/timeline.hpp>

namespace troupe {
namespace {

/// How long a leaving node waits for its peers to take its last messages.
constexpr duration goodbye_limit = std::chrono::seconds{10};

}  // namespace

node_core::node_core(std::shared_ptr<environment> loop, job_settings job, node_options options,
                     head_services services)
    : loop_{std::move(loop)},
      job_{std::move(job)},
      options_{std::move(options)},
      services_{std::move(services)},
      handle_{std::shared_ptr<node_core>{std::shared_ptr<void>{}, this}, false},
      losses_{std::make_unique<loss_tracker>(*this)},
      joiner_{std::make_unique<joiner>(*this, job_)},
      succession_{std::make_unique<succession>(*this, job_)},
      status_{std::make_unique<status_board>(*this)} {
  job_.settings_.lane = options_.lane.value_or(job_.settings_.lane);
  job_.settings_.log = options_.log.value_or(job_.settings_.log);
}

node_core::~node_core() = default;

node_core& node_core::of(const node& handle) {
  if (!handle.core_) {
    fail(errc::invalid_state, "this node has been moved from");
  }
  return *handle.core_;
}

void node_core::log(log_level level, std::string_view text, std::string_view actor) const {
  if (level >= job_.settings().log) {
    auto* running = static_cast<local_actor*>(actor.empty() ? detail::running_actor() : nullptr);
    write_log(level, job_.settings().rank, running != nullptr ? running->name() : actor, text);
  }
}

std::shared_ptr<void>& node_core::local_value(const void* variable) {
  return has_left() ? throw gone() : local_values_[variable];
}

void node_core::start_tracing() {
  timeline_ = std::make_unique<timeline>(handle_);
}

std::optional<node> node_core::take_held_head() {
  std::optional<node> taken = std::move(held_head_);
  held_head_.reset();
  return taken;
}

void node_core::hold_head(node head) {
  if (held_head_) {
    redirecting_head_.emplace(std::move(*held_head_));
  }
  held_head_.emplace(std::move(head));
}

void node_core::stay_until(future<void> done) {
  ++reasons_to_stay_;
  done.on_ready([this](const result<void>&) { --reasons_to_stay_; });
}

node node_core::start(std::shared_ptr<environment> loop, job_settings job, const node_options& options,
                      const head_services& services) {
  detail::check_may_block().value();
  node joined{std::make_shared<node_core>(std::move(loop), std::move(job), options, services), true};
  explain_failure([] { return "joining the job"; }, [&] { joined.core_->join(); });
  return joined;
}

void node_core::join() {
  const job_settings& job = job_.settings();
  if (job.holds_head && !job.head) {
    start_first_head();
  }
  future<void> linked = ready_future();
  {
    const node_lock lock{handle_};
    make_parts();
    spawn_agent(handle_);
    if (job.head) {
      serve_as_head();
    } else {
      linked = joiner_->dial_head();
    }
  }
  loop_->start();
  linked.get();
  if (job.rank != launcher_rank) {
    joiner_->enter_job();
  }
}

node node_core::start_head(job_settings job) {
  job.rank = launcher_rank;
  job.head = true;
  node head{std::make_shared<node_core>(loop_->make_sibling(), std::move(job),
                                        node_options{.timeout = options_.timeout}, services_),
            true};
  head.core_->join();
  return head;
}

void node_core::start_first_head() {
  job_settings job = job_.settings();
  job.label = "membership in rank 0's process";
  job.first_address = job.in_kubernetes ? job.address : "";
  // The name may not resolve here yet, or may stand for an address that is only forwarded to this host.
  if (const std::string host = host_of(job.address); !is_numeric(host) && !is_loopback(host)) {
    job.address = make_address(any_host, port_of(job.address));
  }
  job_.settings_.address = of(held_head_.emplace(start_head(std::move(job)))).job_.settings().address;
}

void node_core::make_parts() {
  const process_info process = loop_->process();
  proto::Member& self = job_.self_;
  self.set_node(loop_->random_number() | 1U);
  self.set_rank(job_.settings().rank);
  self.set_pid(process.pid);
  self.set_process(process.id);
  self.set_host(process.host);
  self.set_processors(process.processors.id);
  self.set_label(job_.settings().label);
  if (const std::string warning = process.simulated ? "" : allow_links(job_.settings().size);
      !warning.empty()) {
    log(log_level::warning, warning, "links");
  }
  caf_ = std::make_unique<caf_host>(*loop_, self.node());
  router_ = std::make_unique<router>(loop_, *caf_, handle_, self, options_);
  names_ = std::make_unique<name_table>(*router_);
  offers_ = std::make_unique<offer_table>();
  const auto on_open = [this](link& opened) {
    router_->network().connect(opened);
    log(log_level::debug, fmt::format("linked to {} by {}", to_string(opened.peer()), opened.pipe().name()),
        "links");
    joiner_->check_linked();
  };
  const auto on_refusal = [this](const error& reason) {
    log(log_level::info, reason.during("refusing a connection").what(), "links");
  };
  links_ = std::make_unique<link_table>(
      *loop_, self, job_.settings_,
      link_table::handlers{on_open, std::bind_front(&router::on_frame, router_.get()),
                           std::bind_front(&loss_tracker::on_link_closed, losses_.get()), on_refusal,
                           std::bind_front(&succession::on_silent, succession_.get())});
  job_.links_ = links_.get();
  loop_->warn = [this](std::string_view text) { log(log_level::warning, text); };
  loop_->list_waits = [this] {
    std::vector<std::string> lines = router_->list_waits();
    links_->parcels().for_each_box([&](const parcel_box& box) { box.list_waits(lines); });
    return lines;
  };
}

void node_core::serve_as_head() {
  job_.head_ = job_.self().node();
  spawn_membership(handle_);
  for (const auto start_service : services_) {
    start_service(handle_);
  }
  joiner_->listen_as_head();
  if (!job_.settings().heritage) {  // Else it does not have the role yet.
    start_metrics();
  }
  spawn_observer(handle_);  // Last, so that a job that cannot start leaves another's timeline alone.
  if (!job_.settings().trace.empty()) {
    start_tracing();
  }
}

void node_core::start_metrics() {
  if (!job_.settings().metrics.empty()) {
    metrics_ = serve_metrics(*this);
  }
}

void node_core::stop_metrics() {
  metrics_.reset();
}

void node_core::step_down(const error& cause) {
  loop_->loop().post([this, cause] {
    if (has_left() || job_.cut_off()) {
      return;
    }
    log(log_level::warning, cause.what(), "membership");
    losses_->cut_off(cause);  // First, so that no member takes the end of an actor here for an answer.
    stop_metrics();
    router_->actors().stop(actor_table::selection::services_too);
  });
}

void node_core::leave() noexcept {
  // A simulation ends a wait with an exception when it crashes the node.
  if (links_ && !loop_->halted()) {
    std::ignore = detail::attempt([this] { say_goodbye(); });
  }
  std::ignore = detail::attempt([this] {
    close_links();
    loop_->stop();
  });
  release();
  // That may have offloaded more. Its thread must not be the last to hold the environment, which joins it.
  std::ignore = detail::attempt([this] { loop_->stop(); });
  held_head_.reset();
  redirecting_head_.reset();
}

void node_core::say_goodbye() {
  const auto is_alone = [this] { return links_->member_links().empty(); };
  {
    const node_lock lock{handle_};
    loop_->wait_until([this] { return reasons_to_stay_ == 0; });
    if (job_.settings().holds_head && job_.settings().head && std::uncaught_exceptions() == 0) {
      std::ignore = interruption::wait_until(*loop_, is_alone);  // The others need membership while they run.
    }
    if (timeline_) {
      timeline_->finish(goodbye_limit);
    }
    if (job_.settings().head && !job_.log().folders().empty() && !is_alone()) {
      return;  // A run is under way. To its members this head is lost, and another follows.
    }
  }
  // Before anything else, so that membership knows who went first when others fail for want of this node.
  message<proto::Departure> notice;
  notice.body.set_reporter(job_.self().node());
  *notice.body.mutable_member() = job_.self();
  notice.body.set_left(true);
  std::ignore =
      call_async(handle_, membership_of(handle_), std::move(notice)).within(goodbye_limit).get_result();

  const node_lock lock{handle_};
  close_boxes();
  router_->actors().stop(actor_table::selection::spawned);
  loop_->wait_until([this] { return !router_->actors().has_spawned_actors(); });
  job_.set_cut_off(gone());
  links_->stop_connecting(gone());
  for (const auto* open : {&links_->member_links(), &links_->guest_links()}) {
    for (const auto& [peer, connection] : *open) {
      connection->say_goodbye();
    }
  }
  loop_->wait_at_most(goodbye_limit, [&] { return is_alone() && links_->guest_links().empty(); });
}

void node_core::close_boxes() {
  if (links_) {
    links_->parcels().for_each_box([](parcel_box& box) { box.leave(); });
  }
}

void node_core::close_links() {
  const node_lock lock{handle_};
  job_.set_cut_off(gone());
  succession_->fail_waiters(gone());
  if (links_) {
    links_->close(gone());
    router_->actors().release_threads();
  }
}

void node_core::release() {
  const node_lock lock{handle_};
  const auto drain = [this] {
    while (loop_->loop().ready_tasks() > 0) {
      loop_->loop().run_task();
    }
  };
  close_boxes();
  if (router_) {
    router_->actors().stop(actor_table::selection::services_too);
    drain();
    router_->fail_all_calls(gone());
  }
  losses_->fail_watchers(gone());
  drain();
  loop_->list_waits = nullptr;
  loop_->warn = [](std::string_view) {};
  std::exchange(local_values_, {});
  offers_.reset();
  names_.reset();
  metrics_.reset();
  timeline_.reset();
  router_.reset();
  job_.links_ = nullptr;
  links_.reset();
  caf_.reset();
  loop_->loop().clear_timers();
}

}  // namespace troupe
