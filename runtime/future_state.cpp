#include <troupe/messages/fail.hpp>
#include <troupe/runtime/environment.hpp>
#include <troupe/runtime/future_state.hpp>
#include <troupe/runtime/interruption.hpp>

namespace troupe {

environment*& environment::held() noexcept {
  thread_local environment* current = nullptr;
  return current;
}

namespace detail {

baton_guard::baton_guard(environment* home) : home_{home}, outer_{environment::held()} {
  if (home_ != nullptr && home_ != outer_) {
    home_->take_baton();
    environment::held() = home_;
  }
}

baton_guard::~baton_guard() {
  if (home_ != nullptr && home_ != outer_) {
    home_->release_baton();
    environment::held() = outer_;
  }
}

bool future_core::ready() const {
  const baton_guard guard{home_.get()};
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
  const baton_guard guard{home_.get()};
  if (!ready_ && !interruption::wait_until(*home_, [this] { return ready_; })) {
    return interruption::failure();
  }
  return ready_ ? result<void>{} : error{errc::cancelled, "the node has crashed"};
}

void future_core::fail(const error& failure) {
  settle([&] { failure_ = failure; });
}

void future_core::cancel() {
  const baton_guard guard{home_.get()};
  fail({errc::cancelled, "cancelled"});
  for (const auto& source : sources_) {
    if (const auto pending = source.lock()) {
      pending->cancel();
    }
  }
}

void future_core::on_ready(std::function<void()> callback) {
  const baton_guard guard{home_.get()};
  if (ready_) {
    callback();
  } else {
    callback_ = std::move(callback);
  }
}

void future_core::settle(const std::function<void()>& store) {
  const auto keep = shared_from_this();  // The timer or the callback may hold the last reference.
  const baton_guard guard{home_.get()};
  if (ready_) {
    return;
  }
  store();
  ready_ = true;
  activity_ = nullptr;
  if (timer_) {
    home_->loop().cancel(*timer_);
  }
  if (callback_) {
    std::exchange(callback_, nullptr)();
  }
}

void future_core::await(std::optional<duration> limit, std::function<std::string()> activity) {
  activity_ = std::move(activity);
  if (limit) {
    start_timer({home_->now(), *limit}, true);
  }
}

void future_core::limit(duration limit) {
  const baton_guard guard{home_.get()};
  if (!ready_) {
    impose({home_->now(), limit});
  }
}

void future_core::depend_on(const std::shared_ptr<future_core>& source) {
  sources_.push_back(source);
  if (imposed_) {
    impose(*imposed_);
  }
}

void future_core::impose(const time_limit& limit) {
  if (ready_) {
    return;
  }
  imposed_ = limit;
  for (const auto& source : sources_) {
    if (const auto pending = source.lock()) {
      pending->impose(limit);
    }
  }
  start_timer(limit, false);
}

void future_core::time_out(duration length) {
  for (const auto& source : std::vector{sources_}) {  // They go first, because their errors say more.
    if (const auto pending = source.lock(); pending && imposed_ && !pending->ready_) {
      pending->time_out(length);
    }
  }
  const error late =
      make_error(errc::timed_out, "no answer within {:g} s", std::chrono::duration<double>{length}.count());
  fail(activity_ ? late.during(activity_()) : late);
}

void future_core::start_timer(const time_limit& limit, bool is_backstop) {
  if (timer_) {
    home_->loop().cancel(*timer_);
  }
  timer_ = home_->after(
      limit.length - (home_->now() - limit.start),
      [self = shared_from_this(), limit] { self->time_out(limit.length); },
      is_backstop ? event_loop::timer_kind::backstop : event_loop::timer_kind::ordinary);
}

}  // namespace detail
}  // namespace troupe
