#include <troupe/python/native/interpreter.hpp>
#include <troupe/runtime/loop/environment.hpp>

#include <pthread.h>

#include <atomic>
#include <vector>

namespace troupe::python {
namespace {

struct kept_objects {
  std::mutex mutex;
  std::vector<PyObject*> unused;
};

kept_objects& kept() {
  static auto* const objects = new kept_objects;  // A node's thread may outlive the statics.
  return *objects;
}

constinit std::atomic<pid_t> joined_process = 0;
thread_local bool is_own_thread = false;

/// Keeps Python's state for a thread of Troupe's until that ends, with its thread-local variables.
class python_thread {
public:
  python_thread() {
    PyGILState_Ensure();
    state_ = PyEval_SaveThread();
    is_own_thread = true;
  }

  /// Before Python 3.12.4, `PyGILState_Release` frees the state twice if a variable's destructor takes the
  /// GIL.
  ~python_thread() {
    PyEval_RestoreThread(state_);
    PyThreadState_Clear(state_);
    PyThreadState_Delete(PyEval_SaveThread());
  }

  python_thread(const python_thread&) = delete;
  python_thread& operator=(const python_thread&) = delete;

private:
  PyThreadState* state_ = nullptr;
};

}  // namespace

std::shared_ptr<const void> keep(nb::object object) {
  return {object.release().ptr(), [](PyObject* own) {
            if (own_process() == joined_process) {
              const std::lock_guard lock{kept().mutex};
              kept().unused.push_back(own);
            }
          }};
}

void drop_kept_objects() {
  while (true) {  // One at a time, since a finaliser may call Troupe.
    std::unique_lock lock{kept().mutex};
    if (kept().unused.empty()) {
      return;
    }
    PyObject* object = kept().unused.back();
    kept().unused.pop_back();
    lock.unlock();
    Py_DECREF(object);
  }
}

void in_python(const std::function<void()>& work) {
  if (!is_own_thread && PyGILState_GetThisThreadState() == nullptr) {
    thread_local const python_thread state;
  }
  const nb::gil_scoped_acquire gil;
  try {
    work();
  } catch (const nb::python_error& raised) {
    throw error{errc::exception, raised.what()};
  }
}

bool may_get_signals() noexcept {
  return !is_own_thread;
}

bool wait_for(node& home, std::optional<duration> limit, const std::function<bool()>& done) {
  environment& loop = environment_of(home);
  if (loop.halted()) {
    loop.wait_until(done);  // It throws, which ends a program that would try again for ever.
  }
  if (done() || limit == duration{}) {
    return done();
  }
  const auto is_late = std::make_shared<bool>();
  const auto timer = limit ? std::optional{loop.after(*limit, [is_late] { *is_late = true; })} : std::nullopt;
  const bool has_ended = interruption::wait_until(loop, [&] { return *is_late || done(); });
  if (timer) {
    loop.loop().cancel(*timer);
  }
  return has_ended ? done() : throw interruption::failure();
}

pid_t own_process() noexcept {
  static pid_t known = [] {
    pthread_atfork(nullptr, nullptr, [] { known = getpid(); });
    return getpid();
  }();
  return known;
}

void check_not_forked() {
  if (const pid_t parent = joined_process; parent != 0 && parent != own_process()) {
    fail(errc::invalid_state,
         "this process was forked from process {}, as a DataLoader worker is, and only that one can use "
         "Troupe",
         parent);
  }
}

void note_join() {
  check_not_forked();
  joined_process = own_process();
}

}  // namespace troupe::python
