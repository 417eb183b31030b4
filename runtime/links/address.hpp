#pragma once

// Addresses are HOST:PORT, with an IPv6 host in square brackets.

#include <troupe/messages/text/fail.hpp>

#include <algorithm>
#include <charconv>
#include <cstdint>
#include <string>
#include <string_view>

namespace troupe {

/// Every interface, by IPv4 and IPv6.
inline constexpr std::string_view any_host = "[::]";

[[nodiscard]] inline std::string host_of(const std::string& address) {
  return address.substr(0, address.rfind(':'));
}

[[nodiscard]] inline std::string port_of(const std::string& address) {
  return address.substr(address.rfind(':') + 1);
}

[[nodiscard]] inline std::string make_address(std::string_view host, std::string_view port) {
  const bool needs_brackets = host.find(':') != std::string_view::npos && !host.starts_with('[');
  return needs_brackets ? fmt::format("[{}]:{}", host, port) : fmt::format("{}:{}", host, port);
}

[[nodiscard]] inline bool is_wildcard(std::string_view host) {
  return host == "0.0.0.0" || host == any_host;
}

[[nodiscard]] inline bool is_numeric(std::string_view host) {
  return host.starts_with('[') || host.find_first_not_of("0123456789.") == std::string_view::npos;
}

/// Whether it says so itself. Another name may stand for loopback too.
[[nodiscard]] inline bool is_loopback(std::string_view host) {
  return host.starts_with("localhost") || host.ends_with("localhost") || host == "ip6-loopback" ||
         host == "[::1]" || (host.starts_with("127.") && is_numeric(host));
}

/// Throws unless it has the form of an address.
inline void check_address(const std::string& address) {
  const std::string host = host_of(address);
  const std::string port = port_of(address);
  std::uint16_t number = 0;
  const auto [end, mistake] = std::from_chars(port.data(), port.data() + port.size(), number);
  if (host == address || host.empty() || mistake != std::errc{} || end != port.data() + port.size()) {
    refuse("'{}' is not HOST:PORT", address);
  }
  if (host.starts_with('[') ? !host.ends_with(']') : host.find(':') != std::string::npos) {
    refuse("'{}' is not HOST:PORT; an IPv6 host stands in square brackets", address);
  }
}

}  // namespace troupe
