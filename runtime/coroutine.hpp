#pragma once

// Inside an actor, a function that returns a future may `co_await` any other. docs/actors.md is the guide.

#if defined(__GNUC__) && !defined(__clang__) && __GNUC__ < 13
#error \
    "g++ 12 and older destroy the members of an aggregate temporary twice in a co_await. Use Clang, or g++ 13 or later."
#endif

#include <troupe/runtime/future.hpp>

#include <coroutine>
#include <optional>

namespace troupe::detail {

/// A coroutine belongs to the actor that has called it. If that ends first, or the coroutine's future is
/// cancelled or times out, the coroutine is destroyed where it waits, and what it waits for is cancelled.
template <class T>
class coroutine_base {
public:
  coroutine_base() {
    state_->report_ignored_error_to(self_.mailbox());
    state_->note_actor(self_);
  }

  ~coroutine_base() {
    if (outcome_) {  // Only now, when its variables have been destroyed.
      state_->complete(std::move(*outcome_));
    } else {
      state_->abandon("its actor has ended");
      state_->cancel_sources();
    }
  }

  coroutine_base(const coroutine_base&) = delete;
  coroutine_base& operator=(const coroutine_base&) = delete;

  [[nodiscard]] future<T> get_return_object() const { return future<T>{state_}; }
  [[nodiscard]] std::suspend_never initial_suspend() const noexcept { return {}; }
  [[nodiscard]] std::suspend_never final_suspend() const noexcept { return {}; }
  void unhandled_exception() { outcome_.emplace(error::from()); }

  template <class U>
  class awaiter {
  public:
    awaiter(coroutine_base& waiting, future<U> pending) : waiting_{waiting}, pending_{std::move(pending)} {}

    [[nodiscard]] bool await_ready() const noexcept { return false; }

    void await_suspend(std::coroutine_handle<> frame) {
      actor_context& self = waiting_.self_;
      waiting_.state_->depend_on(future_access::state(pending_));
      const auto keep_alive = self.at_end([frame] { frame.destroy(); });
      pending_.then_result(self, [this, frame, keep_alive](result<U> outcome) {
        keep_alive();
        outcome_.emplace(std::move(outcome));
        waiting_.state_->ready() ? frame.destroy() : frame.resume();
      });
    }

    U await_resume() { return std::move(*outcome_).value(); }

  private:
    coroutine_base& waiting_;
    future<U> pending_;
    std::optional<result<U>> outcome_;
  };

  template <class U>
  [[nodiscard]] awaiter<U> await_transform(future<U>&& pending) {
    return {*this, std::move(pending)};
  }

  template <class U>
  [[nodiscard]] awaiter<U> await_transform(future<U>& pending) {
    return {*this, std::move(pending)};
  }

protected:
  std::optional<result<T>> outcome_;

private:
  static actor_context& caller() {
    if (running_actor() == nullptr) {
      throw error{errc::invalid_state,
                  "a coroutine that returns a future can be called only inside an actor"};
    }
    return *running_actor();
  }

  actor_context& self_ = caller();
  std::shared_ptr<future_state<T>> state_ = std::make_shared<future_state<T>>(loop_of(self_));
};

template <class T>
struct coroutine : coroutine_base<T> {
  void return_value(T value) { this->outcome_.emplace(std::move(value)); }
};

template <>
struct coroutine<void> : coroutine_base<void> {
  void return_void() { outcome_.emplace(); }
};

}  // namespace troupe::detail

template <class T, class... Arguments>
struct std::coroutine_traits<troupe::future<T>, Arguments...> {
  using promise_type = troupe::detail::coroutine<T>;
};
