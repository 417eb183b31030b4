#pragma once

// Actors that live beside membership, and that start when a member first asks for one.

#include <troupe/runtime/membership/services.hpp>
#include <troupe/runtime/node/job_view.hpp>

#include <string>

namespace troupe {

/// Asks for what the head has offered as `type`.
template <class Interface>
[[nodiscard]] future<Interface> find_on_head(node& home, const std::string& type,
                                             const std::string& arguments) {
  return ask_for(home, job_view::of(home).head(), type, arguments)
      .then([kept = home.share()](const proto::ActorAddress& found) {
        return handle_at<Interface>(*kept, found);
      });
}

}  // namespace troupe
