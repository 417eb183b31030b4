#include <troupe/runtime/environment.hpp>
#include <troupe/runtime/interruption.hpp>

#include <utility>

namespace troupe {

interruption*& interruption::current() noexcept {
  thread_local interruption* innermost = nullptr;
  return innermost;
}

interruption::interruption(std::function<bool()> is_wanted)
    : is_wanted_{std::move(is_wanted)}, outer_{std::exchange(current(), this)} {}

interruption::~interruption() {
  current() = outer_;
}

bool interruption::wait_until(environment& home, const std::function<bool()>& done) {
  const interruption* const own = current();
  if (own == nullptr) {
    home.wait_until(done);
    return true;
  }
  while (!done() && !home.wait_at_most(std::chrono::milliseconds{50}, done)) {
    // A signal's handler may call the node.
    home.release_baton();
    environment::held() = nullptr;
    const bool wanted = own->is_wanted_();
    home.take_baton();
    environment::held() = &home;
    if (wanted) {
      return done();
    }
  }
  return true;
}

}  // namespace troupe
