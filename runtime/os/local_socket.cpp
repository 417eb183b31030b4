#include <troupe/runtime/os/local_socket.hpp>
#include <troupe/runtime/os/own_sockets.hpp>

#include <sys/socket.h>
#include <sys/un.h>

#include <array>
#include <cstring>

namespace troupe {
namespace {

constexpr int socket_flags = SOCK_NONBLOCK | SOCK_CLOEXEC;

/// Opens a socket, and binds or connects it to `name`. Returns an empty descriptor if that fails.
descriptor open_local(std::string_view name, int (*attach)(int, const sockaddr*, socklen_t)) {
  descriptor opened = own_socket([] { return socket(AF_UNIX, SOCK_SEQPACKET | socket_flags, 0); });
  checked(opened.get(), "opening a Unix socket");
  sockaddr_un address{.sun_family = AF_UNIX};
  const std::size_t length = name.copy(&address.sun_path[1], sizeof address.sun_path - 1);
  const auto size = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + length);
  return attach(opened.get(), reinterpret_cast<const sockaddr*>(&address), size) == 0 ? std::move(opened)
                                                                                      : descriptor{};
}

bool same_user(const descriptor& socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  return getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && peer.uid == geteuid();
}

struct alignas(cmsghdr) control_buffer {
  std::array<char, CMSG_SPACE(sizeof(int))> bytes{};
};

}  // namespace

descriptor listen_local(std::string_view name) {
  descriptor listening = open_local(name, bind);
  checked(listening ? listen(listening.get(), SOMAXCONN) : -1, "listening on a Unix socket");
  return listening;
}

descriptor connect_local(std::string_view name) {
  descriptor connected = open_local(name, connect);
  return same_user(connected) ? std::move(connected) : descriptor{};
}

descriptor accept_local(const descriptor& listening) {
  while (true) {
    descriptor accepted =
        own_socket([&] { return accept4(listening.get(), nullptr, nullptr, socket_flags); });
    if (!accepted || same_user(accepted)) {
      return accepted;
    }
  }
}

bool send_local(const descriptor& socket, std::string_view bytes, const descriptor& file) {
  iovec data{const_cast<char*>(bytes.data()), bytes.size()};
  msghdr packet{.msg_iov = &data, .msg_iovlen = 1};
  control_buffer control;
  if (file) {
    packet.msg_control = control.bytes.data();
    packet.msg_controllen = control.bytes.size();
    cmsghdr* header = CMSG_FIRSTHDR(&packet);
    header->cmsg_len = CMSG_LEN(sizeof(int));
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    const int number = file.get();
    std::memcpy(CMSG_DATA(header), &number, sizeof number);
  }
  return sendmsg(socket.get(), &packet, MSG_NOSIGNAL) > 0;
}

std::optional<local_packet> receive_local(const descriptor& socket) {
  std::array<char, 64> bytes{};
  iovec data{bytes.data(), bytes.size()};
  control_buffer control;
  msghdr packet{.msg_iov = &data,
                .msg_iovlen = 1,
                .msg_control = control.bytes.data(),
                .msg_controllen = control.bytes.size()};
  ssize_t count = recvmsg(socket.get(), &packet, MSG_CMSG_CLOEXEC);
  if (count < 0 &&
      errno == ECONNRESET) {  // Reported once, ahead of the packets that the peer sent before it closed.
    count = recvmsg(socket.get(), &packet, MSG_CMSG_CLOEXEC);
  }
  if (count <= 0) {
    return std::nullopt;
  }
  int number = -1;
  if (const cmsghdr* header = CMSG_FIRSTHDR(&packet); header != nullptr && header->cmsg_type == SCM_RIGHTS) {
    std::memcpy(&number, CMSG_DATA(header), sizeof number);
  }
  return local_packet{{bytes.data(), static_cast<std::size_t>(count)}, descriptor{number}};
}

}  // namespace troupe
