// Leaving a job.

#include <troupe/runtime/interruption.hpp>
#include <troupe/runtime/links/link_table.hpp>
#include <troupe/runtime/membership/membership.hpp>
#include <troupe/runtime/messaging/router.hpp>
#include <troupe/runtime/node_core.hpp>
#include <troupe/runtime/watch/timeline.hpp>

namespace troupe {
namespace {

/// How long a leaving node waits for its peers to take its last messages.
constexpr duration goodbye_limit = std::chrono::seconds{10};

}  // namespace

void node_core::close_boxes() {
  if (links_) {
    links_->parcels().for_each_box([](parcel_box& box) { box.leave(); });
  }
}

void node_core::say_goodbye() {
  {
    const detail::baton_guard guard{home_.get()};
    home_->wait_until([this] { return lingering_ == 0; });
    if (job_.holds_head && job_.head && std::uncaught_exceptions() == 0) {
      // The others need membership for as long as they run.
      std::ignore = interruption::wait_until(*home_, [this] { return links_->open_links().empty(); });
    }
    if (timeline_) {
      timeline_->finish(goodbye_limit);
    }
  }
  // Before anything else, so that membership knows who went first when others fail for want of this node.
  message<proto::Departure> notice;
  notice.body.set_reporter(self_.node());
  *notice.body.mutable_member() = self_;
  notice.body.set_left(true);
  std::ignore =
      call_async(handle_, membership_of(handle_), std::move(notice)).within(goodbye_limit).get_result();

  const detail::baton_guard guard{home_.get()};
  const auto alone = [this] { return links_->open_links().empty(); };
  close_boxes();
  router_->stop_actors(router::first_free_number);
  home_->wait_until([this] { return !router_->has_actors(router::first_free_number); });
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
  held_head_.reset();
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
  timeline_.reset();
  router_.reset();
  links_.reset();
  caf_.reset();
  home_->loop().clear_timers();
}

}  // namespace troupe
