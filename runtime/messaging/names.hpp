#pragma once

#include <troupe/messages/schemas/membership.pb.h>
#include <troupe/runtime/messaging/endpoint.hpp>

#include <map>
#include <string>

namespace troupe {

/// A node's hold on a name, under which it updates the name's entry at membership.
class name_claim {
public:
  name_claim(node& home, std::string name);

  /// Makes the name stand for an actor, or with no address only holds it. Fails if another claim has the
  /// name. With `outlives_owner` the name stays when this node goes.
  [[nodiscard]] future<void> publish(std::optional<actor_address> address, bool outlives_owner = false) const;

  /// Gives the name up. Those who call it from now on are told `outcome`.
  void end(const result<void>& outcome) const;

private:
  node& home_;
  std::string name_;
  std::uint64_t number_;
};

/// The names that a node uses.
class name_table {
public:
  explicit name_table(router& owner) : owner_{owner} {}

  /// `rank` is set if only that rank can give the name.
  [[nodiscard]] detail::any_actor find(const std::string& name, std::optional<int> rank);
  [[nodiscard]] bool is_in_use(const std::string& name) const { return handles_.contains(name); }
  [[nodiscard]] std::uint64_t next_claim() noexcept { return ++claims_; }

  /// Membership has taken an entry from this node, or has given it one.
  void note(const proto::Publish& entry, bool is_own) { known_[{entry.name(), is_own}] = entry; }
  void recollect(proto::Recollection& told) const;

private:
  router& owner_;
  std::map<std::pair<std::string, bool>, proto::Publish> known_;
  std::map<std::string, detail::any_actor> handles_;
  std::uint64_t claims_ = 0;
};

}  // namespace troupe
