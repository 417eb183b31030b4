#include <troupe/runtime/loop/environment.hpp>
#include <troupe/runtime/loop/interruption.hpp>

#include <utility>

namespace troupe {

interruption*& interruption::current() noexcept {
  thread_local interruption* innermost = nullptr;
  return innermost;
}

interruption::interruption(std::function<bool()> is_wanted)
    : is_wanted_{std::move(is_wanted)}, outer_{std::exchange(current(), this)} {}

interruption::interruption(const bool* flag) : flag_{flag}, outer_{std::exchange(current(), this)} {}

interruption::~interruption() {
  current() = outer_;
}

bool interruption::wait_until(environment& home, const std::function<bool()>& done) {
  const interruption* const own = current();
  if (own == nullptr) {
    home.wait_until(done);
    return true;
  }
  if (own->flag_ != nullptr) {
    home.wait_until([&] { return *own->flag_ || done(); });
    return !*own->flag_ || done();
  }
  while (!done() && !home.wait_at_most(std::chrono::milliseconds{50}, done)) {
    // A signal's handler may call the node.
    home.unlock_loop();
    environment::held() = nullptr;
    const bool wanted = own->is_wanted_();
    home.lock_loop();
    environment::held() = &home;
    if (wanted) {
      return done();
    }
  }
  return true;
}

}  // namespace troupe
