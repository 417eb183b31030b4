#pragma once

#include <troupe/messages/error.hpp>
#include <troupe/runtime/time.hpp>

#include <functional>
#include <random>
#include <string>
#include <vector>

namespace troupe {

class node;

template <class T>
class future;

/// Where an actor stands among those that `spawn_group` has started with it. Any other is a group of one.
struct actor_place {
  int index = 0;
  std::vector<int> ranks;  ///< The job's rank for each member.
  std::string group;       ///< A name that no other group in the job has.
};

/// What an actor's own thread does between messages.
enum class idle_thread : std::uint8_t {
  sleeps,
  /// It turns the node's loop until another thread comes for that, so its next message needs no wake-up. In
  /// return, other messages may wait for 2 ms when a long handler starts.
  serves,
};

/// An actor as its own code sees it. Use it only inside that actor: in its constructor, its handlers, and the
/// functions given to `then` and `after`.
class actor_context {
public:
  using task = std::function<void()>;

  virtual ~actor_context() = default;

  [[nodiscard]] virtual troupe::node& node() = 0;

  /// So that `self` can stand wherever a node is asked for.
  operator troupe::node&() { return node(); }

  [[nodiscard]] virtual const actor_place& place() const = 0;

  /// Messages wait, in order, until `done` is ready. Timers and the functions given to `then` still run. If
  /// `done` fails, so does the actor.
  virtual void hold_until(future<void> done) = 0;

  /// Runs `work` inside the actor after `delay`, unless it has ended. Calling the result cancels that.
  virtual std::function<void()> after(duration delay, task work) = 0;

  /// The same, for a timer that ends nobody's wait. A simulation that has only these left reports a deadlock.
  virtual std::function<void()> heartbeat(duration delay, task work) = 0;

  /// Runs `work` when the actor has ended, even if its constructor has thrown. So `work` may not touch the
  /// state, whose destructor is the place for that. It must not throw. Calling the result cancels it.
  virtual std::function<void()> at_end(task work) = 0;

  /// This actor's own generator. Its seed comes from the node's, so a simulation replays it.
  [[nodiscard]] virtual std::mt19937_64& random() = 0;

  /// Ends the actor when the current handler returns. With an error it counts as failed, as it does when a
  /// handler throws.
  virtual void quit(result<void> outcome = {}) = 0;

  /// A function that queues a task to run inside this actor. It may be called from any thread and at any
  /// time; once the actor has ended it does nothing.
  [[nodiscard]] virtual std::function<void(task)> mailbox() = 0;
};

namespace detail {

/// The actor whose code the calling thread is running, or null.
[[nodiscard]] actor_context* running_actor() noexcept;

}  // namespace detail
}  // namespace troupe
