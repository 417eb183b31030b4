#pragma once

#include <troupe/runtime/messaging/endpoint.hpp>

#include <string>

namespace troupe {

/// A node's hold on a name, under which it updates the name's entry at membership.
class name_claim {
public:
  name_claim(node& home, std::string name);

  /// Makes the name stand for an actor, or with no address only holds it. Fails if another claim has the
  /// name.
  [[nodiscard]] future<void> publish(std::optional<actor_address> address) const;

  /// Gives the name up. Those who call it from now on are told `outcome`.
  void end(const result<void>& outcome) const;

private:
  node& home_;
  std::string name_;
  std::uint64_t number_;
};

}  // namespace troupe
