#pragma once

#include <troupe/messages/schemas/wire.pb.h>
#include <troupe/runtime/links/address.hpp>
#include <troupe/runtime/os/processors.hpp>

#include <fmt/format.h>

#include <string>

namespace troupe {

/// Such as "rank 2 (pid 311 on host b)".
[[nodiscard]] inline std::string to_string(const proto::Member& member) {
  const std::string unranked = member.label().empty() ? "the launcher" : member.label();
  return fmt::format("{} ({}on host {})",
                     member.rank() < 0 ? unranked : fmt::format("rank {}", member.rank()),
                     member.pid() != 0 ? fmt::format("pid {} ", member.pid()) : "", member.host());
}

/// Equal for the members of one host. Containers may share a name, and hosts the loopback address.
[[nodiscard]] inline std::string place_of(const proto::Member& member) {
  return member.host() + " " + host_of(member.address());
}

/// How many of its `own` processors `self` can keep busy, beside those of the `members` that are on its host.
template <class Members>
[[nodiscard]] int share_of(const processor_set& own, const proto::Member& self, const Members& members) {
  int neighbours = 0;
  int alike = 0;
  for (const proto::Member& member : members) {
    if (member.host() == self.host()) {
      ++neighbours;
      alike += member.processors() == self.processors() ? 1 : 0;
    }
  }
  return own.share(alike, neighbours);
}

}  // namespace troupe
