#pragma once

#include <troupe/messages/actor_address.pb.h>

#include <compare>
#include <cstdint>
#include <string_view>

namespace troupe {

/// An actor's identity in the job. Numbers are never reused, and their range says what has them:
///
///     0             the receiver of the answers to a node's calls
///     1 and on      the actors that `spawn` starts
///     2^62 and on   services, whose numbers follow from their names
///     2^63 and on   plain CAF actors
///
/// CAF's id of an actor is its number with the top bit flipped, so the ids that CAF gives out stay free.
struct actor_address {
  static constexpr std::uint64_t answers = 0;
  static constexpr std::uint64_t first_service = std::uint64_t{1} << 62U;
  static constexpr std::uint64_t first_plain = std::uint64_t{1} << 63U;

  std::uint64_t node = 0;
  std::uint64_t actor = 0;

  [[nodiscard]] static actor_address from_caf(std::uint64_t node, std::uint64_t id) {
    return {node, id ^ first_plain};
  }
  [[nodiscard]] std::uint64_t caf_id() const noexcept { return actor ^ first_plain; }
  [[nodiscard]] bool is_plain() const noexcept { return actor >= first_plain; }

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

}  // namespace troupe
