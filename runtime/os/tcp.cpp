#include <troupe/runtime/os/tcp.hpp>

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <array>

namespace troupe {
namespace {

using address_list = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;

address_list resolve(const std::string& address) {
  const std::size_t colon = address.rfind(':');
  if (colon == std::string::npos || colon == 0 || colon + 1 == address.size()) {
    refuse("'{}' is not HOST:PORT", address);
  }
  const bool bracketed = address.front() == '[' && address[colon - 1] == ']';
  const std::string host = bracketed ? address.substr(1, colon - 2) : address.substr(0, colon);
  const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int status = getaddrinfo(host.c_str(), &address[colon + 1], &hints, &found); status != 0) {
    refuse("cannot resolve '{}': {}", address, gai_strerror(status));
  }
  return {found, freeaddrinfo};
}

descriptor open_socket(const addrinfo& address) {
  return descriptor{
      checked(socket(address.ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0), "opening a socket")};
}

void enable(const descriptor& socket, int level, int option) {
  const int yes = 1;
  setsockopt(socket.get(), level, option, &yes, sizeof yes);
}

std::string local_address(const descriptor& socket) {
  sockaddr_storage storage{};
  auto* address = reinterpret_cast<sockaddr*>(&storage);
  socklen_t size = sizeof storage;
  checked(getsockname(socket.get(), address, &size), "reading a socket's address");
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  getnameinfo(address, size, host.data(), host.size(), port.data(), port.size(),
              NI_NUMERICHOST | NI_NUMERICSERV);
  return storage.ss_family == AF_INET6 ? fmt::format("[{}]:{}", host.data(), port.data())
                                       : fmt::format("{}:{}", host.data(), port.data());
}

class tcp_stream final : public stream {
public:
  tcp_stream(poller& events, descriptor socket, int connect_error = 0)
      : socket_{std::move(socket)},
        failure_{connect_error},
        subscription_{events.watch(socket_.get(), [this] { std::function{callback_}(); }, true)} {
    enable(socket_, IPPROTO_TCP, TCP_NODELAY);
  }

  result<std::size_t> read(std::span<std::byte> target) override {
    const ssize_t count = recv(socket_.get(), target.data(), target.size(), 0);
    if (count == 0 && failure_ == 0) {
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

  [[nodiscard]] std::string local_host() const override {
    const std::string address = local_address(socket_);
    return address.substr(0, address.rfind(':'));
  }

private:
  result<std::size_t> outcome(ssize_t count) {
    if (count > 0 || (failure_ == 0 && errno == EAGAIN)) {
      return static_cast<std::size_t>(std::max<ssize_t>(count, 0));
    }
    failure_ = failure_ == 0 ? errno : failure_;  // The kernel reports the cause only once.
    return error{errc::lost_peer, std::generic_category().message(failure_)};
  }

  descriptor socket_;
  int failure_;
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
      descriptor accepted{accept4(socket_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC)};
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
  const address_list resolved = resolve(address);
  descriptor socket = open_socket(*resolved);
  enable(socket, SOL_SOCKET, SO_REUSEADDR);
  const std::string activity = "listening on " + address;
  checked(bind(socket.get(), resolved->ai_addr, resolved->ai_addrlen), activity);
  checked(listen(socket.get(), SOMAXCONN), activity);
  return std::make_unique<tcp_listener>(events, std::move(socket), std::move(accept));
}

std::unique_ptr<stream> connect_tcp(poller& events, const std::string& address) {
  const address_list resolved = resolve(address);
  descriptor socket = open_socket(*resolved);
  const bool failed =
      connect(socket.get(), resolved->ai_addr, resolved->ai_addrlen) < 0 && errno != EINPROGRESS;
  const int cause = failed ? errno : 0;
  return std::make_unique<tcp_stream>(events, std::move(socket), cause);
}

}  // namespace troupe
