// Sends 64 MiB to another process over TCP on loopback, and gets them back. Nothing is computed.

#include <troupe/messages/array.hpp>
#include <troupe/runtime/os/descriptor.hpp>

#include "../timing.hpp"

#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/wait.h>

namespace {

using troupe::checked;
using troupe::descriptor;

void send_all(const descriptor& socket, std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    bytes = bytes.subspan(checked(send(socket.get(), bytes.data(), bytes.size(), 0), "send"));
  }
}

/// False at the end of the stream.
bool receive_all(const descriptor& socket, std::span<std::byte> bytes) {
  for (ssize_t count = 1; !bytes.empty() && count > 0; bytes = bytes.subspan(count)) {
    count = checked(recv(socket.get(), bytes.data(), bytes.size(), 0), "recv");
  }
  return bytes.empty();
}

/// On huge pages, like Troupe's own.
troupe::array make_buffer() {
  return troupe::array::zeros({troupe::element_type::uint8, {64 << 20}});
}

}  // namespace

int main() {
  const descriptor listener{checked(socket(AF_INET, SOCK_STREAM, 0), "socket")};
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t length = sizeof address;
  auto* place = reinterpret_cast<sockaddr*>(&address);
  checked(bind(listener.get(), place, length), "bind");
  checked(listen(listener.get(), 1), "listen");
  checked(getsockname(listener.get(), place, &length), "getsockname");
  if (checked(fork(), "fork") == 0) {
    const descriptor peer{checked(accept(listener.get(), nullptr, nullptr), "accept")};
    const troupe::array buffer = make_buffer();
    while (receive_all(peer, buffer.writable().values<std::byte>())) {
      send_all(peer, buffer.bytes());
    }
    return 0;
  }
  {
    const descriptor peer{checked(socket(AF_INET, SOCK_STREAM, 0), "socket")};
    checked(connect(peer.get(), place, length), "connect");
    const troupe::array sent = make_buffer();
    const troupe::array received = make_buffer();
    const auto fill = [&] { std::ranges::fill(sent.writable().values<std::uint8_t>(), 7); };
    bench::print_figure("call", bench::median_microseconds(15, fill, [&] {
                          send_all(peer, sent.bytes());
                          receive_all(peer, received.writable().values<std::byte>());
                        }));
    bench::check_result(std::ranges::equal(sent.bytes(), received.bytes()));
  }
  wait(nullptr);
}
