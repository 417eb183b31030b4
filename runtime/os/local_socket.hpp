#pragma once

// Unix sockets in the abstract namespace, which leave no file behind. They keep packets apart, and a packet
// can carry a descriptor. Nothing here blocks.

#include <troupe/runtime/os/descriptor.hpp>

#include <optional>
#include <string>
#include <string_view>

namespace troupe {

struct local_packet {
  std::string bytes;  ///< At most 64.
  descriptor file;
};

[[nodiscard]] descriptor listen_local(std::string_view name);

/// Both give an empty descriptor unless the other end is a process of the same user.
[[nodiscard]] descriptor connect_local(std::string_view name);
[[nodiscard]] descriptor accept_local(const descriptor& listening);

/// Returns false if the socket is full or closed.
bool send_local(const descriptor& socket, std::string_view bytes, const descriptor& file = {});

/// Nothing if the socket is empty or closed.
[[nodiscard]] std::optional<local_packet> receive_local(const descriptor& socket);

}  // namespace troupe
