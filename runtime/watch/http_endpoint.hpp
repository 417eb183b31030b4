#pragma once

#include <troupe/runtime/future.hpp>
#include <troupe/runtime/links/tls.hpp>
#include <troupe/runtime/loop/environment.hpp>

#include <functional>
#include <list>
#include <memory>
#include <string>

namespace troupe {

/// Serves one page of text, on the node's loop. Anyone may connect, so a connection gets one request of
/// bounded size and time, of which only the first two words are looked at.
class http_endpoint {
public:
  static constexpr std::size_t max_connections = 64;  ///< Beyond this, the oldest is closed.
  static constexpr std::size_t max_request_size = 8192;
  static constexpr duration time_limit = std::chrono::seconds{10};

  struct page {
    std::string path;
    std::string content_type;
    std::function<future<std::string>()> render;
  };

  /// `tls` may be null.
  http_endpoint(environment& home, const std::string& address, const tls_context* tls, page served);

  [[nodiscard]] std::string address() const { return listener_->address(); }

private:
  class connection;

  environment& home_;
  page page_;
  std::list<std::shared_ptr<connection>> connections_;  // Oldest first.
  std::unique_ptr<listener> listener_;
};

}  // namespace troupe
