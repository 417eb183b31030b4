#pragma once

// A node that leaves waits for its actors' methods, and a method may never return.

#include <troupe/python/native/interpreter.hpp>

#include <thread>

namespace troupe::python {

/// Marks its thread as one that runs an actor's Python code. Make and destroy it with the GIL.
class busy_actor {
public:
  explicit busy_actor(const node& home);
  ~busy_actor();

  busy_actor(const busy_actor&) = delete;
  busy_actor& operator=(const busy_actor&) = delete;
};

/// After `grace`, and while the result lives, raises SystemExit in the node's busy actors. That cannot reach
/// one that is blocked outside Python, so Ctrl-C then ends the process. Drop the result without the GIL.
[[nodiscard]] std::jthread interrupt_busy_actors(const node& home, duration grace);

}  // namespace troupe::python
