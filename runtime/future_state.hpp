#pragma once

// The machinery beneath future.hpp. Nothing here is public API.

#include <troupe/messages/error.hpp>
#include <troupe/runtime/time.hpp>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

namespace troupe {

class environment;

namespace detail {

struct future_access;

/// Holds a node's baton, and with it the right to touch the node's state. Guards nest.
class baton_guard {
public:
  /// Does nothing if `home` is null.
  explicit baton_guard(environment* home);
  ~baton_guard();

  baton_guard(const baton_guard&) = delete;
  baton_guard& operator=(const baton_guard&) = delete;

private:
  environment* home_;
  environment* outer_;
};

/// Fails if the calling thread holds a baton, as it does inside an actor.
result<void> check_may_block();

/// The blocking form of an operation. Where it may not block, `start` is not called.
template <class Start>
auto block_on(const Start& start) {
  check_may_block().value();
  return start().get();
}

/// The part of a future that does not depend on its type. The first outcome wins.
class future_core : public std::enable_shared_from_this<future_core> {
public:
  explicit future_core(std::shared_ptr<environment> home) : home_{std::move(home)} {}
  virtual ~future_core() = default;

  [[nodiscard]] const std::shared_ptr<environment>& home() const noexcept { return home_; }
  [[nodiscard]] bool ready() const;

  /// Returns when there is an outcome, or with an error if this thread may not block.
  result<void> wait();

  void fail(const error& failure);

  /// Fails, as do the futures that this one depends on.
  void cancel();

  /// `callback` runs with the baton, at once if there is an outcome.
  void on_ready(std::function<void()> callback);

  /// Says what is awaited, for the error at the time limit, and sets the limit that holds for want of
  /// another.
  void await(std::optional<duration> limit, std::function<std::string()> activity);

  /// Replaces the time limit, also of the futures that this one depends on.
  void limit(duration limit);

  /// The source shares this future's time limit and cancellation.
  void depend_on(const std::shared_ptr<future_core>& source);

protected:
  /// Calls `store` and announces the outcome, unless there is one already.
  void settle(const std::function<void()>& store);

  std::optional<error> failure_;

private:
  struct time_limit {
    time_point start;
    duration length;
  };

  void impose(const time_limit& limit);
  void time_out(duration length);
  void start_timer(const time_limit& limit, bool is_backstop);

  std::shared_ptr<environment> home_;
  bool ready_ = false;
  std::function<void()> callback_;
  std::function<std::string()> activity_;
  std::optional<std::pair<time_point, std::uint64_t>> timer_;
  std::optional<time_limit> imposed_;
  std::vector<std::weak_ptr<future_core>> sources_;
};

template <class T>
class future_state final : public future_core {
public:
  using future_core::future_core;

  void complete(result<T> outcome) {
    settle([&] { outcome_.emplace(std::move(outcome)); });
  }

  /// Call once, when it is ready.
  result<T> take() { return outcome_ ? std::move(*outcome_) : result<T>{failure_.value()}; }

private:
  std::optional<result<T>> outcome_;
};

/// What `work` returns or throws, as a value.
template <class Work>
result<std::invoke_result_t<Work>> attempt(Work&& work) {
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

/// Calls `function` with the value in `outcome`, or with nothing if its type is void.
template <class Function, class T>
auto call_with(Function& function, result<T>&& outcome) {
  if constexpr (std::is_void_v<T>) {
    return function();
  } else {
    return function(std::move(outcome).value());
  }
}

}  // namespace detail
}  // namespace troupe
