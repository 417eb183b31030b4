#pragma once

#include <troupe/runtime/loop/environment.hpp>
#include <troupe/runtime/messaging/endpoint.hpp>

#include <atomic>
#include <map>
#include <optional>

namespace troupe {

/// An actor of this node: its state, timers and outcome, around the CAF actor that holds its mailbox and
/// behavior. The functions of `actor_context` take the loop lock themselves, for an actor that has a thread.
class local_actor final : public endpoint, public actor_context {
public:
  local_actor(router& owner, actor_address address, const detail::actor_recipe& recipe, std::uint64_t seed);

  /// The actor of that node whose code the calling thread is running, or null.
  [[nodiscard]] static local_actor* running_on(const router& owner) noexcept;

  /// Makes the CAF actor, and then the state, whose constructor may throw.
  detail::any_actor start(const detail::actor_recipe& recipe);

  /// Null once it has ended.
  [[nodiscard]] const detail::any_actor& handle() const noexcept { return handle_; }

  void deliver(caf::mailbox_element_ptr& letter) override;

  /// Gives the actor no message until `congested` has room. An actor that has a thread waits there instead.
  void pause_for(const std::shared_ptr<endpoint>& congested);

  /// Says where its thread waits for room, or with null that it no longer does.
  void note_blocked_on(std::shared_ptr<endpoint> congested) { paused_for_ = std::move(congested); }
  [[nodiscard]] const endpoint* paused_for() const noexcept { return paused_for_.get(); }

  /// Whether it has handled all its messages.
  [[nodiscard]] bool is_idle() const;

  /// For its own turn: whether another message waits.
  [[nodiscard]] bool has_more_to_handle() const;

  /// Ends the actor after the messages that it has now, paused or not. Its blocking calls fail from now on.
  void finish(result<void> outcome);
  void release_thread() { thread_ = nullptr; }

  [[nodiscard]] troupe::node& node() override;
  [[nodiscard]] const actor_place& place() const override { return place_; }
  void hold_until(future<void> done) override;
  std::function<void()> after(duration delay, task work) override {
    return start_timer(delay, std::move(work), event_loop::timer_kind::ordinary);
  }
  std::function<void()> heartbeat(duration delay, task work) override {
    return start_timer(delay, std::move(work), event_loop::timer_kind::backstop);
  }
  std::function<void()> at_end(task work) override;
  [[nodiscard]] std::mt19937_64& random() override;
  void quit(result<void> outcome) override;
  [[nodiscard]] std::function<void(task)> mailbox() override;

private:
  class shell;
  friend class detail::open_call;

  [[nodiscard]] std::weak_ptr<local_actor> weak() {
    return std::static_pointer_cast<local_actor>(shared_from_this());
  }

  /// A function that any thread may call at any time, and that calls `work(actor, ...)` with the loop lock if
  /// the actor is still there.
  template <class Work>
  [[nodiscard]] auto from_anywhere(Work work);

  [[nodiscard]] shell& caf_actor() const;
  std::function<void()> start_timer(duration delay, task work, event_loop::timer_kind kind);
  void post(task work);
  void resume();
  void run_last_tasks();

  /// Gives the actor's outcome. `reason` is CAF's, in case a link or an exit message has ended it.
  result<void> on_exit(const caf::error& reason);

  detail::any_actor handle_;
  std::shared_ptr<void> state_;
  actor_place place_;
  bool is_built_in_;
  bool has_thread_;
  environment::offloader thread_;
  std::optional<result<void>> planned_outcome_;
  std::optional<error> end_cause_;
  bool has_deferred_ = false;  // In the handler that is running.
  std::map<std::uint64_t, event_loop::timer> timers_;
  std::map<std::uint64_t, task> last_tasks_;
  std::uint64_t last_ticket_ = 0;  // Of those two.
  std::uint64_t seed_;
  std::optional<std::mt19937_64> random_;

  std::atomic<int> holds_ = 0;
  std::shared_ptr<endpoint> paused_for_;
  bool parked_ = false;  // It has messages, and is not in the scheduler's queue.
  bool finishing_ = false;
};

}  // namespace troupe
