#pragma once

// The rules between Python's lock (the GIL) and a node's loop lock: no thread waits for one while it holds
// the other. So every call into Troupe goes through `without_gil`, and Troupe holds Python objects through
// `keep`.

#include <troupe/messages/text/fail.hpp>
#include <troupe/runtime/loop/future_state.hpp>
#include <troupe/runtime/loop/interruption.hpp>
#include <troupe/runtime/node.hpp>

#include <nanobind/nanobind.h>
#include <unistd.h>

#include <functional>
#include <memory>
#include <mutex>
#include <optional>

namespace troupe::python {

namespace nb = nanobind;

/// Holds the object for a thread that may lack the GIL. The reference goes at the end of the next call.
[[nodiscard]] std::shared_ptr<const void> keep(nb::object object);
void drop_kept_objects();
[[nodiscard]] inline nb::handle kept_object(const std::shared_ptr<const void>& kept) {
  return static_cast<PyObject*>(const_cast<void*>(kept.get()));
}

/// For a thread that lacks the GIL and any loop lock. Python's exception comes out as an `error`.
void in_python(const std::function<void()>& work);

/// False on the threads that Troupe has started.
[[nodiscard]] bool may_get_signals() noexcept;

/// Under a `node_lock`. Returns `done()`, and throws if the wait is interrupted.
bool wait_for(node& home, std::optional<duration> limit, const std::function<bool()>& done);

/// `getpid`, without a system call.
[[nodiscard]] pid_t own_process() noexcept;

/// Throws in a child that was forked after this process had joined a job.
void check_not_forked();
void note_join();

/// What a signal's handler raises meanwhile ends the waits of `work`, and is raised here.
template <class Work>
auto without_gil(const Work& work) {
  std::optional<nb::python_error> raised;
  std::optional<interruption> on_signal;
  if (may_get_signals()) {  // Its looks would hide an actor's end, and a simulation's deadlock.
    on_signal.emplace([&raised] {
      const nb::gil_scoped_acquire gil;
      if (!raised && PyErr_CheckSignals() != 0) {
        raised.emplace();
      }
      return raised.has_value();
    });
  }
  using value = decltype(work());
  result<value> outcome = [&]() -> result<value> {
    const nb::gil_scoped_release released;
    try {
      if constexpr (std::is_void_v<value>) {
        work();
        return {};
      } else {
        return work();
      }
    } catch (const error& failure) {
      return failure;
    }
  }();
  drop_kept_objects();
  if (!outcome && !raised && PyErr_CheckSignals() != 0) {  // A run that Ctrl-C has stopped raises it again.
    raised.emplace();
  }
  if (raised) {
    throw nb::python_error{*raised};
  }
  return std::move(outcome).value();
}

/// An object of Troupe's that Python owns. A forked child neither uses its copy nor destroys it, since that
/// shares memory with the parent and lacks its threads.
template <class T>
class held {
public:
  explicit held(std::shared_ptr<T> object) : object_{std::move(object)} {}
  held(held&&) noexcept = default;
  held& operator=(held&&) = delete;
  ~held() { close(); }

  /// For what needs no loop lock.
  [[nodiscard]] auto& with_gil() const {
    check_not_forked();
    if (!object_) {
      fail(errc::invalid_state, "this object has been closed, or its node has left the job");
    }
    return *object_;
  }

  /// Calls `work(T&)` without the GIL.
  template <class Work>
  auto use(const Work& work) const {  // NOLINT(modernize-use-nodiscard): some work gives nothing.
    std::ignore = with_gil();
    std::shared_ptr<T> shared = object_;  // Another thread may close it meanwhile.
    return without_gil([&] { return work(*std::shared_ptr<T>{std::move(shared)}); });
  }

  void close() {
    if (object_ && own_process() != process_) {
      std::ignore = new std::shared_ptr<T>{std::move(object_)};
    } else if (std::shared_ptr<T> last = std::move(object_)) {
      {
        const nb::gil_scoped_release released;
        last.reset();
      }
      drop_kept_objects();
    }
  }

private:
  std::shared_ptr<T> object_;
  pid_t process_ = own_process();
};

/// For the objects that serve one thread at a time.
[[nodiscard]] inline std::unique_lock<std::recursive_mutex> take_turn(std::recursive_mutex& mutex) {
  std::unique_lock lock{mutex, std::try_to_lock};
  if (!lock) {
    fail(errc::invalid_state, "another thread is in a call of this object");
  }
  return lock;
}

}  // namespace troupe::python
