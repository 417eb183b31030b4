#pragma once

// Which nodes should hold each piece. Nothing here knows of actors or of time.

#include <troupe/actors/parameters/placement/catalog.hpp>

#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace troupe {

/// A node that may hold pieces.
struct candidate {
  std::uint64_t node;
  std::string host;
  bool stands_in = false;  ///< It holds a replica only where the others are too few, or all on one host.
  bool is_slow = false;    ///< The same, but it may own pieces if there is no other.

  bool operator==(const candidate&) const = default;
};

/// By piece, the nodes that hold it, with the owner first.
using placement = std::vector<std::vector<std::uint64_t>>;

/// Gives each piece `copies` holders, or all candidates if they are fewer. They are on different hosts where
/// there are enough, and within that rule the nodes hold and own equal numbers of dense pieces, and of
/// buckets. It changes `before` no more than that needs. At least one candidate does not stand in.
[[nodiscard]] placement place(placement before, int dense_pieces, std::span<const candidate> candidates,
                              int copies);

/// Cuts the catalog of a new service into pieces, notes their number there, and places them. In a training
/// run the owners take turns, so that every link is in use throughout a backward pass. Otherwise each owns
/// one range, so that a large parameter travels as few arrays.
[[nodiscard]] placement first_placement(proto::Service& service, std::span<const candidate> candidates);

/// Fills in `service.placement` from its places. The nodes of `wanted` that are not in `holders` become
/// learners.
void write_placement(proto::Service& service, const placement& holders, const placement& wanted);
[[nodiscard]] placement read_placement(const proto::Service& service);

}  // namespace troupe
