#include <troupe/runtime/watch/http_endpoint.hpp>

#include <fmt/format.h>

#include <array>
#include <string_view>

namespace troupe {

class http_endpoint::connection : public std::enable_shared_from_this<connection> {
public:
  connection(http_endpoint& owner, std::unique_ptr<stream> accepted)
      : owner_{owner},
        stream_{std::move(accepted)},
        timer_{owner.home_.after(time_limit, [this] { close(); }, event_loop::timer_kind::backstop)} {
    stream_->on_ready([this] { advance(); });
  }

  ~connection() { owner_.home_.loop().cancel(timer_); }

  connection(const connection&) = delete;
  connection& operator=(const connection&) = delete;

  void advance() {
    const auto keep = shared_from_this();
    if (!(is_asked_ ? write_response() : read_request())) {
      close();
    }
  }

private:
  void close() { owner_.connections_.remove(shared_from_this()); }

  /// Both return whether the connection is still of use.
  bool read_request() {
    std::array<char, 1024> bytes{};
    while (request_.find("\r\n\r\n") == std::string::npos) {
      const result<std::size_t> count = stream_->read(std::as_writable_bytes(std::span{bytes}));
      if (!count || count.value() == 0) {
        return static_cast<bool>(count);
      }
      request_.append(bytes.data(), count.value());
      if (request_.size() > max_request_size) {
        return false;
      }
    }
    is_asked_ = true;
    const std::string wanted = "GET " + owner_.page_.path;
    if (!request_.starts_with(wanted + " ") && !request_.starts_with(wanted + "?")) {
      respond("404 Not Found", "There is only " + wanted + "\n");
      return true;
    }
    owner_.page_.render().on_ready([self = weak_from_this()](result<std::string> text) {
      if (const auto alive = self.lock()) {
        alive->respond(text ? "200 OK" : "503 Service Unavailable",
                       text ? text.value() : text.failure().what());
      }
    });
    return true;
  }

  bool write_response() {
    while (written_ < response_.size()) {
      const result<std::size_t> count = stream_->write(std::as_bytes(std::span{response_}).subspan(written_));
      if (!count || count.value() == 0) {
        return static_cast<bool>(count);
      }
      written_ += count.value();
    }
    return response_.empty();
  }

  void respond(std::string_view status, const std::string& body) {
    response_ =
        fmt::format("HTTP/1.1 {}\r\nContent-Type: {}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n{}",
                    status, owner_.page_.content_type, body.size(), body);
    advance();
  }

  http_endpoint& owner_;
  std::unique_ptr<stream> stream_;
  event_loop::timer timer_;
  std::string request_;
  bool is_asked_ = false;
  std::string response_;
  std::size_t written_ = 0;
};

http_endpoint::http_endpoint(environment& home, const std::string& address, const tls_context* tls,
                             page served)
    : home_{home},
      page_{std::move(served)},
      listener_{home.listen(address, [this, tls](std::unique_ptr<stream> accepted) {
        if (connections_.size() == max_connections) {
          connections_.pop_front();
        }
        if (tls != nullptr) {
          accepted = tls->wrap(std::move(accepted), link_role::acceptor);
        }
        connections_.emplace_back(std::make_shared<connection>(*this, std::move(accepted)))->advance();
      })} {}

}  // namespace troupe
