#pragma once

#include <troupe/actors/collectives/coordinator/coordinator.hpp>
#include <troupe/actors/collectives/coordinator/registrar.hpp>
#include <troupe/runtime/membership/head_calls.hpp>
#include <troupe/runtime/node/job_view.hpp>

#include <memory>
#include <utility>

namespace troupe {

/// A group member's way to its coordinator, on whichever head the job has. It needs the loop lock.
class coordinator_link : public std::enable_shared_from_this<coordinator_link> {
public:
  coordinator_link(node& home, group_member_actor member)
      : home_{*home.share()}, member_{std::move(member)} {}

  [[nodiscard]] const group_member_actor& member() const noexcept { return member_; }

  void enter(const proto::GroupFormed& formed) {
    formed_ = formed;
    coordinator_ = formed.coordinator();
  }

  template <class Request>
  [[nodiscard]] auto call(message<Request> request, time_limit limit = time_limit::usual) {
    ++open_calls_;
    return with_coordinator(
               [&home = home_, request = std::move(request), limit](const coordinator_actor& found) {
                 return call_async(home, found, request, limit);
               })
        .then_result([self = shared_from_this()](auto outcome) {
          --self->open_calls_;
          self->stop_member_if_due();
          return outcome;
        });
  }

  [[nodiscard]] future<void> await_end() {
    return with_coordinator(
        [&home = home_](const coordinator_actor& found) { return await_end_async(home, found); });
  }

  /// Once its calls are answered, since a later coordinator would take the member's end for a loss.
  void stop_member() {
    has_left_ = true;
    stop_member_if_due();
  }

private:
  template <class Use>
  [[nodiscard]] std::invoke_result_t<Use, const coordinator_actor&> with_coordinator(Use use) {
    return across_heads(home_,
                        [self = shared_from_this(), use = std::move(use)] { return self->find().then(use); });
  }

  [[nodiscard]] future<coordinator_actor> find() {
    if (has_stopped_) {
      return ready_future<coordinator_actor>(error{errc::invalid_state, "this member has left the group"});
    }
    // The hub of a star was lost with its calls under way.
    if (coordinator_.node() == job_view::of(home_).head() || formed_.hub_box() != 0) {
      return ready_future<coordinator_actor>(handle_at<coordinator_actor>(home_, coordinator_));
    }
    return call_async(home_, registrar_of(home_), message<proto::GroupFormed>{formed_}, no_time_limit)
        .then([self = shared_from_this()](const message<proto::ActorAddress>& next) {
          self->coordinator_ = next.body;
          return handle_at<coordinator_actor>(self->home_, next.body);
        });
  }

  void stop_member_if_due() {
    if (has_left_ && open_calls_ == 0 && !std::exchange(has_stopped_, true)) {
      std::ignore = future_from([this] { return stop_async(home_, member_); });
    }
  }

  node& home_;
  group_member_actor member_;
  proto::GroupFormed formed_;
  proto::ActorAddress coordinator_;
  int open_calls_ = 0;
  bool has_left_ = false;
  bool has_stopped_ = false;
};

}  // namespace troupe
