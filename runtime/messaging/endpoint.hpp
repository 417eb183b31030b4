#pragma once

#include <troupe/messages/wire.pb.h>
#include <troupe/runtime/actor.hpp>

#include <compare>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace troupe {

class router;

/// An actor's identity in the job. Numbers are never reused.
struct actor_address {
  std::uint64_t node = 0;
  std::uint64_t actor = 0;

  auto operator<=>(const actor_address&) const = default;
};

[[nodiscard]] inline actor_address from_proto(const proto::ActorAddress& wire) {
  return {wire.node(), wire.actor()};
}

[[nodiscard]] inline proto::ActorAddress to_proto(const actor_address& address) {
  proto::ActorAddress wire;
  wire.set_node(address.node);
  wire.set_actor(address.actor);
  return wire;
}

/// What stands behind a handle: an actor of this node, one of another, or a name.
class endpoint : public std::enable_shared_from_this<endpoint> {
public:
  using watcher = std::function<void(const result<void>&)>;

  /// The calls to this endpoint that are unanswered.
  struct backlog {
    std::size_t calls = 0;
    std::size_t bytes = 0;
    std::vector<std::function<void()>> on_room;
  };

  endpoint(router& owner, actor_address address, std::string label)
      : owner_{owner}, address_{address}, label_{std::move(label)} {}
  virtual ~endpoint() = default;

  [[nodiscard]] router& owner() const noexcept { return owner_; }
  [[nodiscard]] actor_address address() const noexcept { return address_; }

  /// For error messages, such as "shard on rank 2".
  [[nodiscard]] const std::string& label() const noexcept { return label_; }

  /// Null while the actor lives.
  [[nodiscard]] const result<void>* outcome() const noexcept { return outcome_ ? &*outcome_ : nullptr; }

  /// Passes a message on. Unless `call` is 0, the router is told of its answer. May throw.
  virtual void deliver(std::uint64_t call, caf::message content) = 0;

  /// Calls `callback` when the actor has ended, at once if it has. Returns what `unwatch` takes.
  virtual std::uint64_t watch(watcher callback) {
    if (outcome_) {
      callback(*outcome_);
      return 0;
    }
    watchers_.emplace(++watches_, std::move(callback));
    return watches_;
  }

  void unwatch(std::uint64_t ticket) { watchers_.erase(ticket); }

  backlog load;

protected:
  friend class router;

  void tell_watchers(const result<void>& outcome) {
    for (const auto& [ticket, callback] : std::exchange(watchers_, {})) {
      callback(outcome);
    }
  }

private:
  router& owner_;
  actor_address address_;
  std::string label_;
  std::optional<result<void>> outcome_;
  std::map<std::uint64_t, watcher> watchers_;
  std::uint64_t watches_ = 0;
};

/// A base of every CAF actor that a handle can refer to.
struct endpoint_holder {
  virtual ~endpoint_holder() = default;

  std::shared_ptr<endpoint> target;
};

/// Why a call to an actor that has ended gets no answer.
[[nodiscard]] inline error as_failure(const result<void>& outcome, const std::string& label) {
  return outcome ? error{errc::lost_peer, label + " has ended"} : outcome.failure();
}

}  // namespace troupe
