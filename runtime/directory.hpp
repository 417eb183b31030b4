#pragma once

// Finding actors by name.

#include <troupe/runtime/actor.hpp>

#include <string>
#include <vector>

namespace troupe {

enum class name_scope : std::uint8_t {
  job,   ///< One actor in the job has the name.
  node,  ///< One actor on each node may have it.
};

namespace detail {

[[nodiscard]] std::string node_scoped(const std::string& name, int rank);
[[nodiscard]] future<void> give_name(node& home, const any_actor& named, const std::string& name,
                                     const codec_list& codecs);
[[nodiscard]] any_actor find(node& home, const std::string& name, std::optional<int> rank,
                             const codec_list& codecs);

}  // namespace detail

/// Lets every node find the actor until it ends. Fails if a living actor has the name.
template <class... Signatures>
[[nodiscard]] future<void> give_name_async(node& home, const actor<Signatures...>& named,
                                           const std::string& name, name_scope scope = name_scope::job) {
  return future_from([&] {
    return detail::give_name(home, detail::erase(named),
                             scope == name_scope::job ? name : detail::node_scoped(name, home.rank()),
                             detail::interface_parts<actor<Signatures...>>::codecs());
  });
}

template <class... Signatures>
void give_name(node& home, const actor<Signatures...>& named, const std::string& name,
               name_scope scope = name_scope::job) {
  detail::block_on([&] { return give_name_async(home, named, name, scope); });
}

/// A handle to whichever actor has `name`, at once. Calls wait until the name is first given, and while a
/// supervisor restarts the actor; they fail once it has ended for good.
template <class Interface>
[[nodiscard]] Interface find(node& home, const std::string& name) {
  return caf::actor_cast<Interface>(
      detail::find(home, name, std::nullopt, detail::interface_parts<Interface>::codecs()));
}

/// The same for a name that was given with `name_scope::node` on `rank`. Calls fail if that rank is gone.
template <class Interface>
[[nodiscard]] Interface find(node& home, const std::string& name, int rank) {
  return caf::actor_cast<Interface>(detail::find(home, detail::node_scoped(name, rank), rank,
                                                 detail::interface_parts<Interface>::codecs()));
}

/// Calls the actor of that node-scoped name on each of `home.members()`. The replies are in order of rank.
template <class Interface, class Request>
  requires accepts<Interface, Request>
[[nodiscard]] auto call_everywhere_async(node& home, const std::string& name,
                                         const message<Request>& request) {
  return future_from([&] {
    std::vector<future<reply_of<Interface, Request>>> calls;
    for (const int rank : home.members()) {
      calls.push_back(call_async(home, find<Interface>(home, name, rank), request));
    }
    return when_all(std::move(calls));
  });
}

template <class Interface, class Request>
  requires accepts<Interface, Request>
auto call_everywhere(node& home, const std::string& name, const message<Request>& request) {
  return detail::block_on([&] { return call_everywhere_async<Interface>(home, name, request); });
}

}  // namespace troupe
