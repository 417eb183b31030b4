#pragma once

#include <troupe/messages/wire.pb.h>

#include <fmt/format.h>

#include <string>

namespace troupe {

/// Such as "rank 2 (pid 311 on host b)".
[[nodiscard]] inline std::string to_string(const proto::Member& member) {
  return fmt::format("{} (pid {} on host {})",
                     member.rank() < 0 ? "the launcher" : fmt::format("rank {}", member.rank()), member.pid(),
                     member.host());
}

/// The HOST of HOST:PORT.
[[nodiscard]] inline std::string host_of(const std::string& address) {
  return address.substr(0, address.rfind(':'));
}

/// Equal for the members of one host. Containers may share a name, and hosts the loopback address.
[[nodiscard]] inline std::string place_of(const proto::Member& member) {
  return member.host() + " " + host_of(member.address());
}

}  // namespace troupe
