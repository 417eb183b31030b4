#include <troupe/runtime/links/address.hpp>
#include <troupe/runtime/os/own_sockets.hpp>
#include <troupe/runtime/os/tcp.hpp>

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <optional>

namespace troupe {
namespace {

using address_list = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;

/// A peer whose packets vanish is given up after 15 to 20 s, and not after two minutes.
constexpr int connect_retries = 3;

result<address_list> resolve(const std::string& host, const std::string& port) {
  const std::string bare = host.starts_with('[') ? host.substr(1, host.size() - 2) : host;
  const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int status = getaddrinfo(bare.c_str(), port.c_str(), &hints, &found); status != 0) {
    return make_error(errc::not_found, "cannot resolve '{}': {}", bare, gai_strerror(status));
  }
  return address_list{found, freeaddrinfo};
}

descriptor open_socket(const addrinfo& address) {
  return own_socket([&] { return socket(address.ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0); });
}

void set_option(const descriptor& socket, int level, int option, int value) {
  setsockopt(socket.get(), level, option, &value, sizeof value);
}

std::string to_address(const sockaddr* address, socklen_t size) {
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  getnameinfo(address, size, host.data(), host.size(), port.data(), port.size(),
              NI_NUMERICHOST | NI_NUMERICSERV);
  return make_address(host.data(), port.data());
}

/// `read` is getsockname or getpeername.
std::string address_of_end(const descriptor& socket, decltype(getsockname)* read) {
  sockaddr_storage storage{};
  auto* address = reinterpret_cast<sockaddr*>(&storage);
  socklen_t size = sizeof storage;
  if (read(socket.get(), address, &size) < 0) {
    fail(errc::lost_peer, "reading a socket's address: {}", std::generic_category().message(errno));
  }
  return to_address(address, size);
}

std::string local_address(const descriptor& socket) {
  return address_of_end(socket, getsockname);
}

class tcp_stream final : public stream {
public:
  tcp_stream(poller& events, descriptor accepted) : events_{events} { adopt(std::move(accepted)); }

  /// Tries one address after another.
  tcp_stream(poller& events, result<address_list> targets) : events_{events} {
    if (targets) {
      targets_ = std::move(targets).value();
      next_target_ = targets_.get();
      connect_next();
    } else {
      failure_ = targets.failure();
    }
  }

  result<std::size_t> read(std::span<std::byte> target) override {
    const ssize_t count = recv(socket_.get(), target.data(), target.size(), 0);
    if (count == 0 && !failure_) {
      return error{errc::lost_peer, "the connection was closed"};
    }
    return outcome(count);
  }

  result<std::size_t> write(std::span<const std::byte> source) override {
    return outcome(send(socket_.get(), source.data(), source.size(), MSG_NOSIGNAL));
  }

  result<std::size_t> write_both(std::span<const std::byte> first,
                                 std::span<const std::byte> second) override {
    std::array parts{iovec{const_cast<std::byte*>(first.data()), first.size()},
                     iovec{const_cast<std::byte*>(second.data()), second.size()}};
    const msghdr whole{.msg_iov = parts.data(), .msg_iovlen = parts.size()};
    return outcome(sendmsg(socket_.get(), &whole, MSG_NOSIGNAL));
  }

  void on_ready(std::function<void()> callback) override { callback_ = std::move(callback); }

  [[nodiscard]] std::string local_host() const override { return host_of(local_address(socket_)); }

  /// The kernel sends packets for the host's own addresses through loopback too.
  [[nodiscard]] bool stays_on_host() const override {
    const std::string peer = host_of(address_of_end(socket_, getpeername));
    return is_loopback(peer) || peer.starts_with("[::ffff:127.") || peer == local_host();
  }

  [[nodiscard]] bool is_broken() const override {
    pollfd asked{.fd = socket_.get()};  // Errors and hang-ups are reported unasked.
    return poll(&asked, 1, 0) > 0;
  }

  /// Linux has this from 6.15 on. Without it the wait doubles at each try, for up to two minutes.
  void retry_every(duration longest) override {
    using namespace std::chrono_literals;
    constexpr int tcp_rto_max_ms = 44;
    set_option(socket_, IPPROTO_TCP, tcp_rto_max_ms,
               static_cast<int>(std::clamp<duration>(longest, 1s, 120s) / 1ms));
  }

private:
  void adopt(descriptor opened) {
    subscription_.reset();
    socket_ = std::move(opened);
    subscription_ = events_.watch(socket_.get(), [this] { std::function{callback_}(); }, true);
    set_option(socket_, IPPROTO_TCP, TCP_NODELAY, 1);
  }

  void connect_next() {
    const addrinfo& target = *std::exchange(next_target_, next_target_->ai_next);
    descriptor opened = open_socket(target);
    if (opened) {
      set_option(opened, IPPROTO_TCP, TCP_SYNCNT, connect_retries);
    }
    if (opened && (connect(opened.get(), target.ai_addr, target.ai_addrlen) == 0 || errno == EINPROGRESS)) {
      adopt(std::move(opened));
    } else {
      give_up(errno);
    }
  }

  /// The kernel reports the cause only once.
  void give_up(int cause) {
    if (next_target_ != nullptr) {
      connect_next();
    } else {  // A lack of descriptors is no fault of the peer's.
      failure_ = error{cause == EMFILE || cause == ENFILE ? errc::system : errc::lost_peer,
                       std::generic_category().message(cause)};
    }
  }

  result<std::size_t> outcome(ssize_t count) {
    if (count > 0) {
      next_target_ = nullptr;
      return static_cast<std::size_t>(count);
    }
    if (!failure_ && errno != EAGAIN) {
      give_up(errno);
    }
    return failure_ ? result<std::size_t>{*failure_} : std::size_t{0};
  }

  poller& events_;
  address_list targets_{nullptr, freeaddrinfo};
  const addrinfo* next_target_ = nullptr;  // Null once bytes have flowed.
  descriptor socket_;
  std::optional<error> failure_;
  std::function<void()> callback_ = [] {};
  poller::subscription subscription_;
};

class tcp_listener final : public listener {
public:
  tcp_listener(poller& events, descriptor socket, accept_function accept)
      : events_{events},
        socket_{std::move(socket)},
        accept_{std::move(accept)},
        subscription_{events.watch(socket_.get(), [this] { accept_all(); }, false)} {}

  [[nodiscard]] std::string address() const override { return local_address(socket_); }

private:
  void accept_all() {
    while (true) {
      descriptor accepted = own_socket(
          [this] { return accept4(socket_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC); });
      if (accepted) {
        accept_(std::make_unique<tcp_stream>(events_, std::move(accepted)));
      } else if (errno != ECONNABORTED) {
        return;
      }
    }
  }

  poller& events_;
  descriptor socket_;
  accept_function accept_;
  poller::subscription subscription_;
};

}  // namespace

std::unique_ptr<listener> listen_tcp(poller& events, const std::string& address,
                                     listener::accept_function accept) {
  check_address(address);
  const std::string activity = "listening on " + address;
  const std::string host = host_of(address);
  const result<address_list> resolved = resolve(host, port_of(address));
  if (!resolved) {
    refuse("{}: {}", activity, resolved.failure().what());
  }
  const addrinfo* target = resolved.value().get();
  // Debian maps a host's own name to 127.0.1.1, which is not what the other hosts take it to mean.
  if (!is_numeric(host) && !is_loopback(host) &&
      is_loopback(host_of(to_address(target->ai_addr, target->ai_addrlen)))) {
    return listen_tcp(events, make_address(any_host, port_of(address)), std::move(accept));
  }
  int cause = 0;
  for (; target != nullptr && cause != EADDRINUSE; target = target->ai_next) {
    if (descriptor socket = open_socket(*target)) {
      set_option(socket, SOL_SOCKET, SO_REUSEADDR, 1);
      set_option(socket, IPPROTO_IPV6, IPV6_V6ONLY, 0);
      if (bind(socket.get(), target->ai_addr, target->ai_addrlen) == 0 &&
          listen(socket.get(), SOMAXCONN) == 0) {
        return std::make_unique<tcp_listener>(events, std::move(socket), std::move(accept));
      }
    }
    cause = errno;
  }
  if (host == any_host && cause == EAFNOSUPPORT) {
    return listen_tcp(events, make_address("0.0.0.0", port_of(address)), std::move(accept));
  }
  throw system_failure(activity, cause);
}

std::unique_ptr<stream> connect_tcp(poller& events, const std::string& address) {
  check_address(address);
  // Whoever listens everywhere does so by IPv4 too, and a container may have no IPv6 loopback.
  const std::string host = host_of(address) == any_host ? "127.0.0.1" : host_of(address);
  return std::make_unique<tcp_stream>(events, resolve(host, port_of(address)));
}

}  // namespace troupe
