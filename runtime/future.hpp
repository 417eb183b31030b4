#pragma once

// Futures, and ways to join them. docs/actors.md is the guide.

#include <troupe/messages/error.hpp>
#include <troupe/runtime/actor_context.hpp>
#include <troupe/runtime/loop/future_state.hpp>
#include <troupe/runtime/time.hpp>

#include <algorithm>
#include <memory>
#include <string>
#include <tuple>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

namespace troupe {

/// A future that has its outcome already.
template <class T = void>
[[nodiscard]] future<T> ready_future(result<T> outcome = {}) {
  auto state = std::make_shared<detail::future_state<T>>(nullptr);
  state->complete(std::move(outcome));
  return future<T>{std::move(state)};
}

/// Calls `start`, which returns a future or a value. What it throws becomes the error of the result.
template <class Start>
[[nodiscard]] auto future_from(Start&& start) {
  using returned = std::invoke_result_t<Start>;
  if constexpr (detail::is_future<returned>) {
    try {
      return start();
    } catch (const std::exception&) {
      return ready_future<detail::value_in<returned>>(error::from());
    }
  } else {
    return ready_future(detail::attempt(start));
  }
}

namespace detail {

template <class T>
[[nodiscard]] auto without_value(future<T> pending) {
  if constexpr (std::is_void_v<T>) {
    return pending;
  } else {
    return pending.then([](auto&&...) {});
  }
}

}  // namespace detail

/// The outcome of an operation that is under way. It can be taken once: by a thread with `get` or
/// `get_result`, or by a function that is given to `then`, `then_result` or `on_ready`.
///
/// The operation owns copies or shares of all the memory that it uses, so dropping, cancelling or timing out
/// a future is always safe. None of the three undoes the operation, which may still take effect.
template <class T>
class future {
public:
  future() = default;
  explicit future(std::shared_ptr<detail::future_state<T>> state) : state_{std::move(state)} {}

  future(future&&) noexcept = default;

  future& operator=(future&& other) noexcept {
    future taken{std::move(other)};
    state_.swap(taken.state_);
    return *this;
  }

  ~future() {
    if (state_) {
      state_->drop();
    }
  }

  /// Whether the outcome is still there to be taken.
  [[nodiscard]] bool valid() const noexcept { return state_ != nullptr; }
  [[nodiscard]] bool ready() const { return state().ready(); }

  /// Blocks, working for the node meanwhile. Inside an actor that has no thread of its own that would be a
  /// deadlock, so there the result is an error.
  result<T> get_result() {
    if (result<void> waited = state().wait(); !waited) {
      return waited.failure();
    }
    return std::exchange(state_, nullptr)->take();
  }

  /// Like `get_result`, but throws the error.
  T get() { return get_result().value(); }

  /// Fails with `errc::timed_out` unless it is ready within `limit`. That replaces the node's usual timeout,
  /// also for the futures that this one waits for.
  future within(duration limit) && {
    state().limit(limit);
    return std::move(*this);
  }

  /// For a wait that a mistake would make endless. After 5 s the log says "still waiting for `what`", and so
  /// does the error at the time limit.
  future waiting_for(std::string what) && {
    future explained = then_result([what](result<T> outcome) -> result<T> {
      const bool is_late = !outcome && outcome.failure().code() == errc::timed_out;
      return is_late ? outcome.failure().during("waiting for " + what) : std::move(outcome);
    });
    explained.state().remind_of(std::move(what));
    return explained;
  }

  /// Fails with `errc::cancelled` unless it is ready already.
  void cancel() { state().cancel(); }

  /// Runs `on_value` inside the actor, and gives a future of what that returns. If it returns a future, the
  /// result has that future's outcome. A tuple may be taken as separate arguments.
  ///
  /// An error skips `on_value`, and becomes the error of the result, as does an exception. If the result is
  /// dropped, so that nobody could see the error, the actor fails with it.
  template <class OnValue>
  auto then(actor_context& self, OnValue on_value) {
    return then_result(self, detail::on_success<T>(std::move(on_value)));
  }

  /// The same, but an error goes to `on_error`. The result has a value if both functions give the same type.
  template <class OnValue, class OnError>
  auto then(actor_context& self, OnValue on_value, OnError on_error) {
    return then_result(self, [on_value = detail::on_success<T>(std::move(on_value)),
                              on_error = std::move(on_error)](result<T> outcome) mutable {
      const auto succeed = [&] { return on_value(std::move(outcome)); };
      const auto recover = [&] { return on_error(outcome.failure()); };
      if constexpr (std::is_same_v<decltype(succeed()), decltype(recover())>) {
        return outcome ? succeed() : recover();
      } else {
        return outcome ? detail::without_value(future_from(succeed))
                       : detail::without_value(future_from(recover));
      }
    });
  }

  /// The same, with one function that takes the `result<T>`.
  template <class OnResult>
  auto then_result(actor_context& self, OnResult on_result) {
    auto next = successor<OnResult>(detail::loop_of(self));
    auto post = self.mailbox();
    next->report_ignored_error_to(post);
    next->note_actor(self);
    const auto step = std::make_shared<detail::actor_step<T, OnResult>>(next, std::move(on_result));
    subscribe(
        [post = std::move(post), step, claim = self.at_end([step] { step->abandon(); })](const auto& done) {
          post([step, done, claim] {
            claim();
            step->run(done->take());
          });
        });
    return troupe::future{std::move(next)};
  }

  // These run their function outside any actor: at once if the outcome is there, and otherwise wherever it
  // arrives, with the node's loop lock. So the function must be brief, and may touch no actor's state.

  template <class OnValue>
  [[nodiscard]] auto then(OnValue on_value) {
    return then_result(detail::on_success<T>(std::move(on_value)));
  }

  template <class OnResult>
  [[nodiscard]] auto then_result(OnResult on_result) {
    auto next = successor<OnResult>(state().loop());
    on_ready([next, on_result = std::move(on_result)](result<T> outcome) mutable {
      next->complete_with([&] { return on_result(std::move(outcome)); });
    });
    return troupe::future{std::move(next)};
  }

  /// `callback(result<T>)` must not throw.
  template <class Callback>
  void on_ready(Callback callback) {
    subscribe([callback = detail::copyable(std::move(callback))](const auto& done) mutable {
      callback(done->take());
    });
  }

  /// Sets `*flag`, with the loop lock, once somebody waits for the outcome or cancels it.
  void flag_when_taken(std::shared_ptr<bool> flag) { state().flag_when_taken(std::move(flag)); }

private:
  friend struct detail::future_access;
  template <class>
  friend class future;

  [[nodiscard]] detail::future_state<T>& state() const {
    if (!state_) {
      throw error{errc::invalid_state, "this future is empty, or its outcome has been taken"};
    }
    return *state_;
  }

  template <class OnResult>
  [[nodiscard]] auto successor(std::shared_ptr<environment> loop) const {
    auto next = std::make_shared<detail::state_after<T, OnResult>>(std::move(loop));
    next->succeed(state());
    return next;
  }

  template <class Callback>
  void subscribe(Callback callback) {
    detail::future_state<T>& own = state();
    const auto done = std::exchange(state_, nullptr);
    own.on_ready([done, callback = std::move(callback)]() mutable { callback(done); });
  }

  std::shared_ptr<detail::future_state<T>> state_;
};

/// The other end of a future. Copies share it, any thread may use it, and the first outcome wins. If the last
/// copy goes before there is one, the future fails.
template <class T = void>
class promise {
public:
  explicit promise(node& home) {
    const auto made = std::make_shared<detail::future_state<T>>(detail::loop_of(home));
    state_ = {made.get(), [made](detail::future_state<T>*) { made->abandon("its promise was dropped"); }};
  }

  /// Call it once.
  [[nodiscard]] future<T> get_future() const { return future<T>{state_->shared()}; }

  void complete(result<T> outcome = {}) const { state_->complete(std::move(outcome)); }

  /// Gives the future a time limit, which `within` replaces. The error then starts with `activity()`.
  void set_default_limit(duration limit, std::function<std::string()> activity) const {
    state_->await(limit, std::move(activity));
  }

private:
  std::shared_ptr<detail::future_state<T>> state_;
};

namespace detail {

/// For the functions that join futures.
struct future_access {
  template <class T>
  static future_state<T>& state(const future<T>& pending) {
    return pending.state();
  }

  /// A state that follows from all `parts`.
  template <class Joined, class T>
  static auto join(const std::vector<future<T>>& parts) {
    const auto pending =
        std::ranges::find_if(parts, [](const auto& part) { return part.state().loop() != nullptr; });
    auto joined =
        std::make_shared<future_state<Joined>>(pending != parts.end() ? pending->state().loop() : nullptr);
    for (const future<T>& part : parts) {
      joined->succeed(part.state());
    }
    return joined;
  }
};

template <class T>
void future_state<T>::follow(future<T> inner) {
  future_state& source = future_access::state(inner);
  const loop_guard guard{(loop() ? loop() : source.loop()).get()};
  const auto target = heir_ && drop_out() ? std::move(heir_) : shared();
  target->depend_on(source);
  source.heir_ = target;
  inner.on_ready([target](result<T> outcome) { target->complete(std::move(outcome)); });
}

template <class T>
template <class Work>
void future_state<T>::complete_with(Work&& work) {
  using returned = std::decay_t<std::invoke_result_t<Work>>;
  if constexpr (is_future<returned>) {
    const result<void> started = attempt([&] { follow(work()); });
    if (!started) {
      fail(started.failure());
    }
  } else if constexpr (std::is_same_v<returned, result<T>>) {
    result<returned> outcome = attempt(work);
    outcome ? complete(std::move(outcome).value()) : fail(outcome.failure());
  } else {
    complete(attempt(work));
  }
}

template <class T>
using or_nothing = std::conditional_t<std::is_void_v<T>, std::monostate, T>;

template <class T>
using list_of = std::conditional_t<std::is_void_v<T>, void, std::vector<or_nothing<T>>>;

/// The value as a tuple, which is empty for void.
template <class T>
using tuple_of = std::conditional_t<std::is_void_v<T>, std::tuple<>, std::tuple<or_nothing<T>>>;

}  // namespace detail

/// The values of all `parts` in order, or the first error as soon as there is one. The parts belong to one
/// node.
template <class T>
future<detail::list_of<T>> when_all(std::vector<future<T>> parts) {
  const auto all = detail::future_access::join<detail::list_of<T>>(parts);
  const detail::loop_guard guard{all->loop().get()};

  struct progress {
    std::vector<std::optional<result<T>>> outcomes;
    std::size_t missing;
  };
  const auto shared =
      std::make_shared<progress>(progress{std::vector<std::optional<result<T>>>(parts.size()), parts.size()});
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
    parts[i].on_ready([all, shared, finish, i](result<T> outcome) {
      if (!outcome) {
        all->fail(outcome.failure());
        return;
      }
      shared->outcomes[i].emplace(std::move(outcome));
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

/// The same for futures of any types. The value is a tuple of theirs, in which those of void have no place,
/// or void if all are.
template <class... Types>
auto when_all(future<Types>... parts) {
  const auto values = std::make_shared<std::tuple<std::optional<detail::tuple_of<Types>>...>>();
  std::vector<future<void>> stored;
  const auto store = [&]<class T>(future<T>& part, auto& slot) {
    stored.push_back(part.then_result([values, &slot](result<T>&& outcome) {
      if constexpr (std::is_void_v<T>) {
        outcome.value();
        slot.emplace();
      } else {
        slot.emplace(std::move(outcome).value());
      }
    }));
  };
  std::apply([&](auto&... slots) { (store(parts, slots), ...); }, *values);
  if constexpr ((std::is_void_v<Types> && ...)) {
    return when_all(std::move(stored));
  } else {
    return when_all(std::move(stored)).then([values] {
      return std::apply([](auto&... slots) { return std::tuple_cat(std::move(*slots)...); }, *values);
    });
  }
}

template <class T>
struct first_of {
  std::size_t index;
  detail::or_nothing<T> value;
};

/// The outcome of whichever of `parts` is ready first, be it an error. The others are cancelled.
template <class T>
future<first_of<T>> when_any(std::vector<future<T>> parts) {
  if (parts.empty()) {
    return ready_future<first_of<T>>(error{errc::invalid_argument, "when_any needs at least one future"});
  }
  const auto any = detail::future_access::join<first_of<T>>(parts);
  const detail::loop_guard guard{any->loop().get()};
  for (std::size_t i = 0; i < parts.size(); ++i) {
    parts[i].on_ready([any, i](result<T> outcome) {
      if (!outcome) {
        any->fail(outcome.failure());
      } else if constexpr (std::is_void_v<T>) {
        any->complete(first_of<T>{i, {}});
      } else {
        any->complete(first_of<T>{i, std::move(outcome).value()});
      }
      any->cancel_sources();
    });
  }
  return future<first_of<T>>{any};
}

/// The same for futures of any types. The variant's `index()` says which was first, and void is
/// `std::monostate`.
template <class... Types>
auto when_any(future<Types>... parts) {
  using either = std::variant<detail::or_nothing<Types>...>;
  std::vector<future<either>> alike;
  const auto add = [&]<std::size_t Index, class T>(std::in_place_index_t<Index> index, future<T>& part) {
    alike.push_back(part.then([index](auto... value) { return either{index, std::move(value)...}; }));
  };
  [&]<std::size_t... Indices>(std::index_sequence<Indices...>) {
    (add(std::in_place_index<Indices>, parts), ...);
  }(std::index_sequence_for<Types...>{});
  return when_any(std::move(alike)).then([](first_of<either> first) { return std::move(first.value); });
}

}  // namespace troupe
