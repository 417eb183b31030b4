#pragma once

#include <troupe/runtime/event_loop.hpp>
#include <troupe/runtime/messaging/endpoint.hpp>

#include <map>
#include <optional>

namespace troupe {

/// An actor of this node: its state, timers and outcome, around the CAF actor that holds its mailbox and
/// behavior.
class local_actor final : public endpoint, public actor_context {
public:
  local_actor(router& owner, actor_address address, std::string name, std::uint64_t seed);

  /// Its label without the rank.
  [[nodiscard]] const std::string& name() const noexcept { return name_; }

  /// Makes the CAF actor, and then the state, whose constructor may throw.
  detail::any_actor start(const detail::actor_recipe& recipe);

  /// Queues a message whose reply goes to `reply_to`.
  void enqueue(detail::any_actor reply_to, std::uint64_t call, caf::message content);
  void deliver(std::uint64_t call, caf::message content) override;

  /// Gives the actor no message until `congested` has room.
  void pause_for(endpoint& congested);

  /// Ends the actor after the messages that it has now, paused or not.
  void finish(result<void> outcome);

  [[nodiscard]] troupe::node& node() override;
  std::function<void()> after(duration delay, task work) override {
    return start_timer(delay, std::move(work), event_loop::timer_kind::ordinary);
  }
  std::function<void()> heartbeat(duration delay, task work) override {
    return start_timer(delay, std::move(work), event_loop::timer_kind::backstop);
  }
  [[nodiscard]] std::mt19937_64& random() override;
  void quit(result<void> outcome) override;
  [[nodiscard]] std::function<void(task)> mailbox() override;

private:
  class shell;
  friend class detail::open_call;

  [[nodiscard]] std::weak_ptr<local_actor> weak() {
    return std::static_pointer_cast<local_actor>(shared_from_this());
  }
  [[nodiscard]] shell& caf_actor() const;
  std::function<void()> start_timer(duration delay, task work, event_loop::timer_kind kind);
  void post(task work);
  void resume();
  void on_exit();

  std::string name_;
  detail::any_actor handle_;  // Null once it has ended.
  std::shared_ptr<void> state_;
  std::optional<result<void>> planned_outcome_;
  std::map<std::uint64_t, event_loop::timer> timers_;
  std::uint64_t timers_started_ = 0;
  std::uint64_t seed_;
  std::optional<std::mt19937_64> random_;

  std::optional<event_loop::timer> pause_;  // Set while it is paused.
  duration next_pause_{};
  bool parked_ = false;  // It has messages, and is not in the scheduler's queue.
  bool finishing_ = false;
};

}  // namespace troupe
