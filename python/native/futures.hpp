#pragma once

#include <troupe/python/native/payload.hpp>
#include <troupe/runtime/loop/shared_future.hpp>
#include <troupe/runtime/os/descriptor.hpp>

#include <functional>
#include <mutex>
#include <optional>
#include <vector>

namespace troupe::python {

using payloads = std::vector<payload>;

/// Takes Python's callbacks from a thread that holds a loop lock to one that may take the GIL.
class callback_queue {
public:
  /// `wake` has that thread call `run`.
  explicit callback_queue(std::function<void()> wake) : wake_{std::move(wake)} {}

  /// For an event loop, which watches `file`.
  callback_queue();

  [[nodiscard]] int file() const noexcept { return file_.get(); }

  void add(std::shared_ptr<const void> kept_callback);
  void run();

private:
  descriptor file_;
  std::function<void()> wake_;
  std::mutex mutex_;
  std::vector<std::shared_ptr<const void>> callbacks_;
};

/// A future that any number of threads and tasks may wait for. An exception that nobody has asked for is
/// logged.
class pending {
public:
  pending(node& home, future<payloads> started) : home_{home.share()}, future_{std::move(started)} {}
  ~pending();

  pending(const pending&) = delete;
  pending& operator=(const pending&) = delete;

  /// Returns whether there is an outcome.
  bool wait(std::optional<duration> limit);
  void on_ready(std::function<void()> listener);

  /// With the GIL, once, after `wait`.
  [[nodiscard]] nb::list take();

private:
  std::shared_ptr<node> home_;
  shared_future<payloads> future_;
  bool is_taken_ = false;
};

using held_future = held<pending>;

/// Calls `start(node&)` without the GIL. What it throws is the future's error.
template <class Start>
[[nodiscard]] held_future start_future(const held<node>& home, const Start& start) {
  return held_future{home.use(
      [&](node& own) { return std::make_shared<pending>(own, future_from([&] { return start(own); })); })};
}

[[nodiscard]] inline future<payloads> without_payloads(future<void> done) {
  return done.then([] { return payloads{}; });
}

}  // namespace troupe::python
