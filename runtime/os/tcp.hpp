#pragma once

#include <troupe/runtime/os/poller.hpp>
#include <troupe/runtime/stream.hpp>

#include <memory>
#include <string>

namespace troupe {

/// Addresses are HOST:PORT, with an IPv6 host in square brackets.
[[nodiscard]] std::unique_ptr<listener> listen_tcp(poller& events, const std::string& address,
                                                   listener::accept_function accept);
[[nodiscard]] std::unique_ptr<stream> connect_tcp(poller& events, const std::string& address);

}  // namespace troupe
