#include <troupe/python/native/interpreter.hpp>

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

}  // namespace

std::shared_ptr<const void> keep(nb::object object) {
  return {object.release().ptr(), [](PyObject* own) {
            if (getpid() == joined_process) {
              const std::lock_guard lock{kept().mutex};
              kept().unused.push_back(own);
            }
          }};
}

void drop_kept_objects() {
  std::vector<PyObject*> unused;
  {
    const std::lock_guard lock{kept().mutex};
    unused.swap(kept().unused);
  }
  for (PyObject* object : unused) {
    Py_DECREF(object);
  }
}

void check_not_forked() {
  if (const pid_t parent = joined_process; parent != 0 && parent != getpid()) {
    fail(errc::invalid_state,
         "this process was forked from process {}, as a DataLoader worker is, and only that one can use "
         "Troupe",
         parent);
  }
}

void note_join() {
  check_not_forked();
  joined_process = getpid();
}

}  // namespace troupe::python
