#pragma once

#include <troupe/python/native/futures.hpp>
#include <troupe/runtime/actor.hpp>

namespace troupe::python {

/// What `offer` calls every actor whose class is Python's.
inline constexpr const char* python_actor_type = "a Python actor";

/// Those of the messages that such an actor takes and gives.
[[nodiscard]] const detail::codec_list& python_codecs();

/// A handle that may outlive its node. The node holds CAF's own, which may not.
class actor_handle {
public:
  actor_handle(node& home, detail::any_actor actor);
  ~actor_handle();

  actor_handle(const actor_handle&) = delete;
  actor_handle& operator=(const actor_handle&) = delete;

  [[nodiscard]] node& home() const noexcept { return *home_; }

  /// Throws once the node has left.
  [[nodiscard]] detail::any_actor actor() const;

  /// The node that gets its messages now, or 0.
  [[nodiscard]] std::uint64_t receiver() const;

private:
  std::shared_ptr<node> home_;
};

using held_handle = held<actor_handle>;

/// With the GIL. They are valid while the list is.
[[nodiscard]] std::vector<const actor_handle*> handles_in(const nb::list& members);

}  // namespace troupe::python
