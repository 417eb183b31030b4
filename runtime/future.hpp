#pragma once

#include <troupe/messages/error.hpp>
#include <troupe/runtime/actor_context.hpp>
#include <troupe/runtime/future_state.hpp>
#include <troupe/runtime/time.hpp>

#include <memory>
#include <type_traits>
#include <utility>
#include <vector>

namespace troupe {

/// The outcome of an operation that is under way. It can be taken once: by a thread with `get` or
/// `get_result`, or by an actor with `then`.
///
/// The operation owns copies or shares of all the memory that it uses, so dropping, cancelling or timing out
/// a future is always safe. None of the three undoes the operation, which may still take effect.
template <class T>
class future {
public:
  future() = default;
  explicit future(std::shared_ptr<detail::future_state<T>> state) : state_{std::move(state)} {}

  future(future&&) noexcept = default;
  future& operator=(future&&) noexcept = default;

  /// Whether the outcome is still there to be taken.
  [[nodiscard]] bool valid() const noexcept { return state_ != nullptr; }
  [[nodiscard]] bool ready() const { return state().ready(); }

  /// Blocks, working for the node meanwhile. Inside an actor that would be a deadlock, so there the result is
  /// an error.
  result<T> get_result() {
    if (result<void> waited = state().wait(); !waited) {
      return waited.failure();
    }
    return std::exchange(state_, nullptr)->take();
  }

  /// Like `get_result`, but throws the error.
  T get() { return get_result().value(); }

  /// Fails with `errc::timed_out` unless it is ready within `limit`, in place of the node's usual timeout.
  future within(duration limit) && {
    state().limit(limit);
    return std::move(*this);
  }

  /// Fails with `errc::cancelled` unless it is ready already.
  void cancel() { state().cancel(); }

  /// Runs `on_value` or `on_error` inside the actor, unless it has ended by then.
  template <class OnValue, class OnError>
  void then(actor_context& self, OnValue on_value, OnError on_error) {
    auto handlers = std::make_shared<std::pair<OnValue, OnError>>(std::move(on_value), std::move(on_error));
    subscribe([post = self.mailbox(), handlers](const std::shared_ptr<detail::future_state<T>>& done) {
      post([done, handlers] {
        if (result<T> outcome = done->take()) {
          detail::call_with(handlers->first, std::move(outcome));
        } else {
          handlers->second(outcome.failure());
        }
      });
    });
  }

  /// Like the above, but an error fails the actor.
  template <class OnValue>
  void then(actor_context& self, OnValue on_value) {
    then(self, std::move(on_value), [](const error& failure) { throw failure; });
  }

private:
  friend struct detail::future_access;

  [[nodiscard]] detail::future_state<T>& state() const {
    if (!state_) {
      throw error{errc::invalid_state, "this future is empty, or its outcome has been taken"};
    }
    return *state_;
  }

  template <class Callback>
  void subscribe(Callback callback) {
    state().on_ready([done = state_, callback = std::move(callback)]() mutable { callback(done); });
    state_.reset();
  }

  std::shared_ptr<detail::future_state<T>> state_;
};

namespace detail {

struct future_access {
  template <class T>
  static future_state<T>& state(const future<T>& pending) {
    return pending.state();
  }

  /// Calls `callback(result<T>)` on the node's loop, outside any actor. It must be brief and must not throw.
  template <class T, class Callback>
  static void when_ready(future<T> pending, Callback callback) {
    pending.subscribe([callback = std::move(callback)](const auto& done) mutable { callback(done->take()); });
  }

  /// The future of `convert(result<T>)`, which runs like the callback above, but may throw.
  template <class T, class Convert>
  static auto transform(future<T> pending, Convert convert) {
    using converted = std::invoke_result_t<Convert, result<T>>;
    auto next = std::make_shared<future_state<converted>>(pending.state().home());
    next->depend_on(pending.state_);
    when_ready(std::move(pending), [next, convert = std::move(convert)](result<T> outcome) mutable {
      next->complete(attempt([&] { return convert(std::move(outcome)); }));
    });
    return future<converted>{std::move(next)};
  }

  /// The outcome of the future that `go_on(value)` returns, or the first error.
  template <class T, class GoOn>
  static auto chain(future<T> pending, GoOn go_on) {
    using following = decltype(call_with(go_on, std::declval<result<T>>()));
    auto last = std::make_shared<std::remove_reference_t<decltype(std::declval<following>().state())>>(
        pending.state().home());
    last->depend_on(pending.state_);
    when_ready(std::move(pending), [last, go_on = std::move(go_on)](result<T> outcome) mutable {
      result<following> started =
          outcome ? attempt([&] { return call_with(go_on, std::move(outcome)); }) : outcome.failure();
      if (!started) {
        last->fail(started.failure());
        return;
      }
      last->depend_on(started.value().state_);
      when_ready(std::move(started).value(), [last](auto ended) { last->complete(std::move(ended)); });
    });
    return following{std::move(last)};
  }
};

template <class T>
using list_of =
    std::conditional_t<std::is_void_v<T>, void, std::vector<std::conditional_t<std::is_void_v<T>, int, T>>>;

}  // namespace detail

/// The values of all `parts` in order, or the first error as soon as there is one. The parts belong to one
/// node.
template <class T>
future<detail::list_of<T>> when_all(std::vector<future<T>> parts) {
  using access = detail::future_access;
  const auto all = std::make_shared<detail::future_state<detail::list_of<T>>>(
      parts.empty() ? nullptr : access::state(parts.front()).home());
  const detail::baton_guard guard{all->home().get()};

  struct progress {
    std::vector<std::optional<result<T>>> outcomes;
    std::size_t missing;
  };
  const auto shared =
      std::make_shared<progress>(std::vector<std::optional<result<T>>>(parts.size()), parts.size());
  const auto finish = [all, shared] {
    if constexpr (std::is_void_v<T>) {
      all->complete({});
    } else {
      std::vector<T> values;
      values.reserve(shared->outcomes.size());
      for (auto& outcome : shared->outcomes) {
        values.push_back(std::move(outcome).value().value());
      }
      all->complete(std::move(values));
    }
  };

  for (std::size_t i = 0; i < parts.size(); ++i) {
    all->depend_on(access::state(parts[i]).shared_from_this());
    access::when_ready(std::move(parts[i]), [all, shared, finish, i](result<T> outcome) {
      if (!outcome) {
        all->fail(outcome.failure());
        return;
      }
      shared->outcomes[i] = std::move(outcome);
      if (--shared->missing == 0) {
        finish();
      }
    });
  }
  if (parts.empty()) {
    finish();
  }
  return future<detail::list_of<T>>{all};
}

}  // namespace troupe
