#pragma once

#include <troupe/runtime/future.hpp>

#include <algorithm>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

namespace troupe {

/// A future that keeps its outcome, so that any number of threads and listeners may wait for it.
template <class T>
class shared_future {
public:
  explicit shared_future(future<T> source) : source_{std::move(source)} {}

  /// Blocks as `future::get` does, but leaves the outcome to `poll`.
  void wait() { state().wait().value(); }

  /// With the loop lock. Returns whether there is an outcome.
  [[nodiscard]] bool poll() {
    if (!outcome_ && state().ready()) {
      outcome_ = state().take();
    }
    return outcome_.has_value();
  }

  /// Once `poll` has found it. It needs no lock.
  [[nodiscard]] result<T>& outcome() { return outcome_.value(); }

  /// With the loop lock, which the listener has too. It is called at once if there is an outcome.
  void on_ready(std::function<void()> listener) {
    if (state().ready()) {
      listener();
      return;
    }
    if (!listeners_) {
      listeners_ = std::make_shared<std::vector<std::function<void()>>>();
      state().on_ready([all = listeners_] {
        std::ranges::for_each(std::exchange(*all, {}), [](const auto& tell) { tell(); });
      });
    }
    listeners_->push_back(std::move(listener));
  }

  /// The last use. `heir(result<T>)` gets the outcome, now or later, and the listeners are not called.
  template <class Heir>
  void leave_to(Heir heir) {
    outcome_ ? heir(*outcome_) : source_.on_ready(std::move(heir));
  }

private:
  [[nodiscard]] detail::future_state<T>& state() const { return detail::future_access::state(source_); }

  future<T> source_;
  std::shared_ptr<std::vector<std::function<void()>>> listeners_;
  std::optional<result<T>> outcome_;
};

}  // namespace troupe
