#pragma once

#include <troupe/runtime/links/stream.hpp>
#include <troupe/runtime/os/poller.hpp>

#include <memory>
#include <string>

namespace troupe {

/// A name other than "localhost" that stands for loopback here means every interface.
[[nodiscard]] std::unique_ptr<listener> listen_tcp(poller& events, const std::string& address,
                                                   listener::accept_function accept);
[[nodiscard]] std::unique_ptr<stream> connect_tcp(poller& events, const std::string& address);

}  // namespace troupe
