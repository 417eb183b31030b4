#pragma once

#include <troupe/runtime/actor.hpp>
#include <troupe/runtime/messaging/actor_address.hpp>
#include <troupe/runtime/messaging/backlog.hpp>

#include <caf/mailbox_element.hpp>

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>

namespace troupe {

class router;

/// What stands behind a handle: an actor of this node, one of another, or a name.
class endpoint : public std::enable_shared_from_this<endpoint> {
public:
  using watcher = std::function<void(const result<void>&)>;

  /// `rank` is negative where errors are to leave it out.
  endpoint(router& owner, actor_address address, std::string name, int rank)
      : owner_{owner}, address_{address}, name_{std::move(name)}, rank_{rank} {}
  virtual ~endpoint() = default;

  [[nodiscard]] router& owner() const noexcept { return owner_; }

  /// Zero for a name.
  [[nodiscard]] actor_address address() const noexcept { return address_; }

  /// Empty for an actor of another node that this one knows only as a sender.
  [[nodiscard]] const std::string& name() const noexcept { return name_; }
  void name_if_nameless(std::string_view name) { name_ = name_.empty() ? name : name_; }

  /// For error messages, such as "shard on rank 2".
  [[nodiscard]] std::string label() const {
    return (name_.empty() ? "an actor" : name_) + (rank_ < 0 ? "" : " on rank " + std::to_string(rank_));
  }

  /// The value of `address_of`.
  [[nodiscard]] virtual proto::ActorAddress describe() const {
    proto::ActorAddress wire = to_proto(address_);
    wire.set_name(name_);
    return wire;
  }

  /// The actor that gets its messages now, if there is one.
  [[nodiscard]] virtual std::optional<actor_address> receiver() const { return address_; }

  /// False while it finds out what `receiver` is. It then tells the router.
  [[nodiscard]] virtual bool knows_receiver() { return true; }

  /// Before a call that must keep its order. A name that had no receiver finds out whether it has one now.
  virtual void check_receiver() {}

  /// Null while the actor lives.
  [[nodiscard]] const result<void>* outcome() const noexcept { return outcome_ ? &*outcome_ : nullptr; }

  /// Passes a message on. If it throws, it has left `letter` alone.
  virtual void deliver(caf::mailbox_element_ptr& letter) = 0;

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

  [[nodiscard]] backlog& unanswered() noexcept { return unanswered_; }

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
  std::string name_;
  int rank_;
  std::optional<result<void>> outcome_;
  std::map<std::uint64_t, watcher> watchers_;
  std::uint64_t watches_ = 0;
  backlog unanswered_;
};

/// A base of the CAF actors that Troupe makes for its handles.
struct endpoint_holder {
  virtual ~endpoint_holder() = default;

  std::shared_ptr<endpoint> target;
};

/// Why a call to an actor that has ended gets no answer.
[[nodiscard]] inline error as_failure(const result<void>& outcome, const std::string& label) {
  return outcome ? error{errc::lost_peer, label + " has ended"} : outcome.failure();
}

}  // namespace troupe
