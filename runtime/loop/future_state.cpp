#include <troupe/messages/text/fail.hpp>
#include <troupe/runtime/actor_context.hpp>
#include <troupe/runtime/loop/environment.hpp>
#include <troupe/runtime/loop/future_state.hpp>
#include <troupe/runtime/loop/interruption.hpp>

#include <algorithm>

namespace troupe {

environment*& environment::held() noexcept {
  thread_local environment* current = nullptr;
  return current;
}

namespace detail {
namespace {

constexpr duration reminder_delay = std::chrono::seconds{5};

}  // namespace

loop_guard::loop_guard(environment* loop) : loop_{loop}, outer_{environment::held()} {
  if (loop_ != nullptr && loop_ != outer_) {
    loop_->lock_loop();
    environment::held() = loop_;
  }
}

loop_guard::~loop_guard() {
  if (loop_ != nullptr && loop_ != outer_) {
    loop_->unlock_loop();
    environment::held() = outer_;
  }
}

bool future_core::ready() const {
  const loop_guard guard{loop_.get()};
  return ready_;
}

result<void> check_may_block() {
  if (environment::held() != nullptr) {
    return error{errc::invalid_state,
                 "a blocking call inside an actor would stop its whole node; use the _async form and then()"};
  }
  return {};
}

result<void> future_core::wait() {
  if (result<void> allowed = check_may_block(); !allowed) {
    return allowed;
  }
  const loop_guard guard{loop_.get()};
  if (const actor_context* caller = running_actor(); caller != nullptr && needs(*caller)) {
    return error{errc::invalid_state,
                 "an actor would block on a future that only it can complete; use then()"};
  }
  mark_taken();
  if (!ready_ && !interruption::wait_until(*loop_, [this] { return ready_; })) {
    return interruption::failure();
  }
  return ready_ ? result<void>{} : error{errc::cancelled, "the node has crashed"};
}

bool future_core::needs(const actor_context& actor) const {
  return !ready_ && (actor_ == &actor || std::ranges::any_of(sources_, [&](const auto& source) {
                       const auto pending = source.lock();
                       return pending && pending->needs(actor);
                     }));
}

void future_core::fail(const error& failure) {
  settle([&] { failure_ = failure; });
}

void future_core::abandon(const char* reason) {
  settle([&] { failure_.emplace(errc::cancelled, reason); });
}

void future_core::cancel() {
  const loop_guard guard{loop_.get()};
  mark_taken();
  abandon("cancelled");
  cancel_sources();
}

void future_core::cancel_sources() {
  const loop_guard guard{loop_.get()};
  for (const auto& source : std::exchange(sources_, {})) {
    if (const auto pending = source.lock()) {
      pending->cancel();
    }
  }
}

void future_core::on_ready(std::function<void()> callback) {
  const loop_guard guard{loop_.get()};
  mark_taken();
  if (ready_) {
    callback();
  } else {
    callback_ = std::move(callback);
  }
}

void future_core::settle(const std::function<void()>& store) {
  const auto keep = shared_from_this();  // The timer or the callback may hold the last reference.
  const loop_guard guard{loop_.get()};
  if (ready_) {
    return;
  }
  store();
  ready_ = true;
  activity_ = nullptr;
  for (const std::optional<timer>& started : {timer_, reminder_}) {
    if (started) {
      loop_->loop().cancel(*started);
    }
  }
  report_if_ignored();
  if (callback_) {
    std::exchange(callback_, nullptr)();
  }
}

bool future_core::drop_out() {
  if (ready_ || limit_ == limit_kind::own) {
    return false;
  }
  callback_ = nullptr;
  settle([] {});
  return true;
}

void future_core::mark_taken() {
  interest_ = interest::taken;
  if (taken_flag_) {
    *taken_flag_ = true;
  }
}

void future_core::drop() noexcept {
  if (report_to_) {
    const loop_guard guard{loop_.get()};
    interest_ = interest_ == interest::held ? interest::dropped : interest_;
    report_if_ignored();
  }
}

void future_core::report_if_ignored() {
  if (failure_ && interest_ == interest::dropped) {
    report_to_([failure = *failure_] { throw error{failure}; });
  }
}

bool future_core::claim_ignored_error() {
  const loop_guard guard{loop_.get()};
  const bool is_dropped = interest_ == interest::dropped;
  interest_ = is_dropped ? interest::taken : interest_;
  return is_dropped;
}

void future_core::await(std::optional<duration> limit, std::function<std::string()> activity) {
  const loop_guard guard{loop_.get()};
  if (ready_) {
    return;
  }
  activity_ = std::move(activity);
  if (limit) {
    start_timer(*limit);
  }
}

void future_core::remind_of(std::string what) {
  const loop_guard guard{loop_.get()};
  if (!ready_) {
    reminder_ = loop_->after(
        reminder_delay, [&loop = *loop_, what = std::move(what)] { loop.warn("still waiting for " + what); },
        event_loop::timer_kind::backstop);
  }
}

void future_core::limit(duration limit) {
  const loop_guard guard{loop_.get()};
  if (!ready_) {
    inherit_limit();
    limit_ = limit_kind::own;
    start_timer(limit);
  }
}

void future_core::depend_on(future_core& source) {
  if (!loop_) {
    loop_ = source.loop_;
  }
  const loop_guard guard{loop_.get()};
  if (sources_.size() == sources_.capacity()) {  // A coroutine may wait for one after another, for ever.
    std::erase_if(sources_, [](const auto& earlier) { return earlier.expired(); });
  }
  sources_.push_back(source.weak_from_this());
  if (limit_ != limit_kind::usual && !ready_) {
    source.inherit_limit();
  }
}

void future_core::succeed(future_core& source) {
  sources_.push_back(source.weak_from_this());
  if (source.report_to_) {
    report_to_ = source.report_to_;
  }
}

void future_core::inherit_limit() {
  if (ready_ || limit_ != limit_kind::usual) {
    return;
  }
  limit_ = limit_kind::inherited;
  stop_timer();
  for (const auto& source : sources_) {
    if (const auto pending = source.lock()) {
      pending->inherit_limit();
    }
  }
}

error future_core::time_out(duration length) {
  std::optional<error> cause;
  for (const auto& source : std::vector{sources_}) {  // They go first, because their errors say more.
    if (const auto pending = source.lock(); pending && limit_ != limit_kind::usual && !pending->ready_) {
      const error late = pending->time_out(length);
      cause = cause.value_or(late);
    }
  }
  const error late = cause.value_or(
      make_error(errc::timed_out, "no answer within {:g} s", std::chrono::duration<double>{length}.count()));
  fail(activity_ ? late.during(activity_()) : late);
  return failure_.value_or(late);
}

void future_core::stop_timer() {
  if (timer_) {
    loop_->loop().cancel(*std::exchange(timer_, std::nullopt));
  }
}

void future_core::start_timer(duration length) {
  stop_timer();
  timer_ = loop_->after(
      length, [self = shared_from_this(), length] { self->time_out(length); },
      limit_ == limit_kind::own ? event_loop::timer_kind::ordinary : event_loop::timer_kind::backstop);
}

}  // namespace detail
}  // namespace troupe
