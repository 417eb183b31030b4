#pragma once

// The machinery beneath future.hpp. Nothing here is public API.

#include <troupe/messages/error.hpp>
#include <troupe/runtime/time.hpp>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

namespace troupe {

class actor_context;
class environment;
class node;

template <class T>
class future;

namespace detail {

struct future_access;

[[nodiscard]] const std::shared_ptr<environment>& loop_of(const node& home);

/// Holds a node's loop lock, and with it the right to touch the node's state. Guards nest.
class loop_guard {
public:
  /// Does nothing if `loop` is null.
  explicit loop_guard(environment* loop);
  ~loop_guard();

  loop_guard(const loop_guard&) = delete;
  loop_guard& operator=(const loop_guard&) = delete;

private:
  environment* loop_;
  environment* outer_;
};

/// Fails if the calling thread holds a loop lock, as it does inside most actors.
result<void> check_may_block();

/// The blocking form of an operation. Where it may not block, `start` is not called.
template <class Start>
auto block_on(const Start& start) {
  check_may_block().value();
  return start().get();
}

/// What `work` returns or throws, as a value.
template <class Work>
result<std::decay_t<std::invoke_result_t<Work>>> attempt(Work&& work) {
  try {
    if constexpr (std::is_void_v<std::invoke_result_t<Work>>) {
      work();
      return {};
    } else {
      return work();
    }
  } catch (...) {
    return error::from();
  }
}

/// The part of a future that does not depend on its type. The first outcome wins.
class future_core : public std::enable_shared_from_this<future_core> {
public:
  using mailbox = std::function<void(std::function<void()>)>;

  /// `loop` may be null for a future that is ready before anyone else has it.
  explicit future_core(std::shared_ptr<environment> loop) : loop_{std::move(loop)} {}
  virtual ~future_core() = default;

  [[nodiscard]] const std::shared_ptr<environment>& loop() const noexcept { return loop_; }
  [[nodiscard]] bool ready() const;

  /// Returns when there is an outcome, or with an error if this thread may not block.
  result<void> wait();

  void fail(const error& failure);

  /// Fails, since nothing is left that could complete it.
  void abandon(const char* reason);

  /// Fails, as do the futures that this one depends on.
  void cancel();
  void cancel_sources();

  /// `callback` runs with the loop lock, at once if there is an outcome.
  void on_ready(std::function<void()> callback);

  /// Says what is awaited, for the error at the time limit, and sets the limit that holds for want of
  /// another.
  void await(std::optional<duration> limit, std::function<std::string()> activity);

  /// Replaces the time limit. The futures that this one depends on lose theirs, unless it came from this
  /// function.
  void limit(duration limit);

  /// Logs a warning if there is no outcome after a few seconds.
  void remind_of(std::string what);

  /// The source shares this future's time limit and cancellation.
  void depend_on(future_core& source);

  /// `depend_on` for a new future, which also takes over the reporting of an ignored error.
  void succeed(future_core& source);

  /// For a new future. If it fails and is dropped untaken, in either order, that actor throws the error.
  void report_ignored_error_to(mailbox post) { report_to_ = std::move(post); }

  /// Only that actor can complete it, which therefore may not block on it.
  void note_actor(const actor_context& needed) noexcept { actor_ = &needed; }

  /// Its `future` has gone.
  void drop() noexcept;

  /// For the actor that would get the report: whether it has been dropped. If so, there will be no report.
  [[nodiscard]] bool claim_ignored_error();

  void flag_when_taken(std::shared_ptr<bool> flag) { taken_flag_ = std::move(flag); }

protected:
  /// Calls `store` and announces the outcome, unless there is one already.
  void settle(const std::function<void()>& store);

  /// Ends with no outcome and tells nobody, unless it has an outcome or a time limit of its own.
  [[nodiscard]] bool drop_out();

  std::optional<error> failure_;

private:
  using timer = std::pair<time_point, std::uint64_t>;

  enum class interest : std::uint8_t { held, taken, dropped };

  enum class limit_kind : std::uint8_t {
    usual,      ///< The default, if it has one.
    inherited,  ///< A future that depends on it has one.
    own,
  };

  void mark_taken();
  void report_if_ignored();
  [[nodiscard]] bool needs(const actor_context& actor) const;
  void inherit_limit();
  void stop_timer();
  void start_timer(duration length);

  /// Gives its error.
  error time_out(duration length);

  std::shared_ptr<environment> loop_;
  bool ready_ = false;
  interest interest_ = interest::held;
  std::function<void()> callback_;
  std::function<std::string()> activity_;
  mailbox report_to_;  // Never changes once the future has been handed out.
  std::shared_ptr<bool> taken_flag_;
  std::optional<timer> timer_;
  std::optional<timer> reminder_;
  limit_kind limit_ = limit_kind::usual;
  const actor_context* actor_ = nullptr;
  std::vector<std::weak_ptr<future_core>> sources_;
};

template <class T>
class future_state final : public future_core {
public:
  using future_core::future_core;

  [[nodiscard]] std::shared_ptr<future_state> shared() {
    return std::static_pointer_cast<future_state>(shared_from_this());
  }

  void complete(result<T> outcome) {
    outcome ? settle([&] { outcome_.emplace(std::move(outcome)); }) : fail(outcome.failure());
  }

  /// Takes what `work` throws or returns: a value, a result or a future.
  template <class Work>
  void complete_with(Work&& work);

  /// Call once, when it is ready.
  result<T> take() { return outcome_ ? std::move(*outcome_) : result<T>{failure_.value()}; }

private:
  /// Takes the outcome of `inner`. In a loop whose every round returns the next one's future, the rounds in
  /// between drop out, so that neither memory nor the stack grows.
  void follow(future<T> inner);

  std::optional<result<T>> outcome_;
  std::shared_ptr<future_state> heir_;  // The state that follows this one, and is all that waits for it.
};

template <class Returned>
struct unwrapped : std::type_identity<Returned> {};

template <class T>
struct unwrapped<future<T>> : std::type_identity<T> {};

template <class T>
struct unwrapped<result<T>> : std::type_identity<T> {};

/// T, for a T, a `future<T>` or a `result<T>`.
template <class Returned>
using value_in = typename unwrapped<std::decay_t<Returned>>::type;

template <class Returned>
inline constexpr bool is_future = std::is_same_v<Returned, future<value_in<Returned>>>;

/// The state of the future that `future<T>::then_result` gives.
template <class T, class OnResult>
using state_after = future_state<value_in<std::invoke_result_t<OnResult&, result<T>>>>;

/// A function of a `result<T>` that throws its error, or gives its value to `function`.
template <class T, class Function>
auto on_success(Function function) {
  return [function = std::move(function)](result<T>&& outcome) mutable {
    if constexpr (std::is_void_v<T>) {
      outcome.value();
      return function();
    } else if constexpr (std::is_invocable_v<Function&, T> || !requires { std::tuple_size<T>{}; }) {
      return function(std::move(outcome).value());
    } else {
      return std::apply(function, std::move(outcome).value());
    }
  };
}

/// `function`, in a form that a `std::function` can hold.
template <class Function>
auto copyable(Function function) {
  if constexpr (std::is_copy_constructible_v<Function>) {
    return function;
  } else {
    return [shared = std::make_shared<Function>(std::move(function))](auto argument) {
      return (*shared)(std::move(argument));
    };
  }
}

/// A function that is to run inside an actor, and the future of its outcome.
template <class T, class OnResult>
class actor_step {
public:
  actor_step(std::shared_ptr<state_after<T, OnResult>> next, OnResult on_result)
      : next_{std::move(next)}, on_result_{std::move(on_result)} {}

  /// Lets go of the function, and of all that it has captured.
  void abandon() {
    on_result_.reset();
    std::exchange(next_, nullptr)->abandon("the actor that was to go on has ended");
  }

  /// Throws an error that nobody else would see, so that the actor takes no further message.
  void run(result<T> outcome) {
    const auto next = std::exchange(next_, nullptr);
    const bool is_unwanted = outcome && next->ready();
    auto returned = attempt([&] {
      return on_result_.value()(
          is_unwanted ? result<T>{error{errc::cancelled, "its chain has been cancelled, or has timed out"}}
                      : std::move(outcome));
    });
    if (!returned && next->claim_ignored_error()) {
      throw error{returned.failure()};
    }
    next->complete_with([&] { return std::move(returned).value(); });
  }

private:
  std::shared_ptr<state_after<T, OnResult>> next_;
  std::optional<OnResult> on_result_;
};

}  // namespace detail
}  // namespace troupe
