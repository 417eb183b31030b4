#pragma once

// For actors that live on the job's head, and for their callers, since the role may pass to another process.

#include <troupe/messages/schemas/membership.pb.h>
#include <troupe/runtime/node.hpp>

#include <cstdint>
#include <functional>
#include <map>
#include <string>

namespace troupe {
namespace detail {

/// Ready unless the node is looking for a new head. It fails if that search does.
[[nodiscard]] future<void> await_head(node& home);
[[nodiscard]] int heads_lost(node& home);

}  // namespace detail

/// The outcome of `start`, which gives a future of something on the head. If that head is lost first and
/// another follows, `start` is called again. It runs with the loop lock, and outside any actor.
template <class Start>
[[nodiscard]] std::invoke_result_t<Start> across_heads(node& home, Start start) {
  using pending = std::invoke_result_t<Start>;
  using value = detail::value_in<pending>;
  const node_lock lock{home};
  return detail::await_head(home).then([kept = home.share(), start = std::move(start)] {
    const int before = detail::heads_lost(*kept);
    return future_from(start).then_result([kept, start, before](result<value> outcome) -> pending {
      if (!outcome && outcome.failure().code() == errc::lost_peer && detail::heads_lost(*kept) != before) {
        return across_heads(*kept, start);
      }
      return ready_future<value>(std::move(outcome));
    });
  });
}

/// On the head: ready when every change so far is in the job's log. It fails if the role has passed on.
[[nodiscard]] future<void> await_records(node& head);

/// Each new head gets what `recollect` gives at that time, with the loop lock.
void tell_new_heads(node& home, const std::string& key, std::function<std::string()> recollect);

/// What each node has told this head under that key, by node. Empty on a job's first head.
[[nodiscard]] std::map<std::uint64_t, std::string> recollections(node& head, const std::string& key);

/// The folder that a run had under an earlier head, or null.
[[nodiscard]] const proto::JobRecord::Folder* inherited_folder(node& head, const std::string& run);

}  // namespace troupe
