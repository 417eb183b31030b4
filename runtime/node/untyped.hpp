#pragma once

// What the bindings of another language need besides the API, since their handles and messages have no C++
// type. They take the loop lock themselves.

#include <troupe/runtime/actor.hpp>

#include <cstdint>
#include <string>

namespace troupe::untyped {

/// Lets the node take these messages before any of its actors or handles has named them.
void learn(node& home, const detail::codec_list& codecs);

/// Empty if the node has not met the message's type.
[[nodiscard]] detail::open_message open(node& home, const caf::message& content);

/// What errors call the actor.
[[nodiscard]] std::string label_of(node& home, const detail::any_actor& handle);

/// The id of the node that a message would go to now. It is 0 for a name that nobody has.
[[nodiscard]] std::uint64_t host_of(node& home, const detail::any_actor& handle);

/// The error of using a node that has left the job.
[[nodiscard]] error node_has_left();

}  // namespace troupe::untyped
