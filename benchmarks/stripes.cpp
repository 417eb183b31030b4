// What one end of a link gains from threads: bench_stripes plain|tls THREADS
//
// Both ends are in this process and take turns, so that each has all of the machine's cores while it works.

#include <troupe/runtime/lanes/striped_stream.hpp>
#include <troupe/runtime/links/tls.hpp>
#include <troupe/runtime/loop/future_state.hpp>
#include <troupe/runtime/os/os_environment.hpp>

#include "timing.hpp"

#include <numeric>

namespace bench {
namespace {

using namespace troupe;
using stream_list = std::vector<std::unique_ptr<stream>>;

void encrypt(const tls_context& tls, std::unique_ptr<stream>& near, std::unique_ptr<stream>& far) {
  std::unique_ptr<tls_stream> dialler = tls.wrap(std::move(near), link_role::dialler);
  std::unique_ptr<tls_stream> acceptor = tls.wrap(std::move(far), link_role::acceptor);
  for (bool is_up = false; !is_up;) {
    is_up = dialler->establish().value();
    is_up = acceptor->establish().value() && is_up;
  }
  near = std::move(dialler);
  far = std::move(acceptor);
}

std::unique_ptr<stream> joined(stream_list stripes, thread_pool& threads) {
  return stripes.size() == 1 ? std::move(stripes.front())
                             : std::make_unique<striped_stream>(std::move(stripes), threads);
}

/// Moves the rest of the chunk at `done`, until it would have to wait. A chunk is as large as a collective's.
template <class Bytes, class Move>
void move_chunk(Bytes bytes, std::size_t& done, const Move& move) {
  constexpr std::size_t chunk = std::size_t{512} << 10;
  const std::size_t end = std::min(bytes.size(), done + chunk - (done % chunk));
  for (std::size_t count = 1; count > 0 && done < end; done += count) {
    count = move(bytes.subspan(done, end - done)).value();
  }
}

void pass(stream& from, stream& to, std::span<const std::byte> source, std::span<std::byte> target) {
  for (std::size_t written = 0, read = 0; read < target.size();) {
    move_chunk(source, written, std::bind_front(&stream::write, &from));
    move_chunk(target, read, std::bind_front(&stream::read, &to));
  }
}

void time_link(bool encrypts, int count) {
  const auto home = make_os_environment();
  const detail::loop_guard guard{home.get()};
  const tls_context tls = tls_context::keyed_by("a benchmark's secret");
  stream_list nears;
  stream_list fars;
  const auto listening =
      home->listen("127.0.0.1:0", [&](std::unique_ptr<stream> far) { fars.push_back(std::move(far)); });
  while (std::ssize(nears) < count) {
    nears.push_back(home->connect(listening->address()));
    home->wait_until([&] { return fars.size() == nears.size(); });
    if (encrypts) {
      encrypt(tls, nears.back(), fars.back());
    }
  }
  thread_pool threads{count, striped_stream::patience};
  const std::unique_ptr<stream> near = joined(std::move(nears), threads);
  const std::unique_ptr<stream> far = joined(std::move(fars), threads);

  std::vector<std::uint32_t> sent(std::size_t{16} << 20);
  std::iota(sent.begin(), sent.end(), 0);
  std::vector<std::uint32_t> received(sent.size());
  const double microseconds = median_microseconds(
      15, [&] { std::ranges::fill(received, 0); },
      [&] {
        pass(*near, *far, std::as_bytes(std::span{sent}), std::as_writable_bytes(std::span{received}));
      });
  check_result(received == sent);
  print_figure("pass", microseconds);
}

}  // namespace
}  // namespace bench

int main(int count, char** words) {
  const std::vector<std::string> arguments(words, words + count);
  bench::time_link(arguments.at(1) == "tls", std::stoi(arguments.at(2)));
}
