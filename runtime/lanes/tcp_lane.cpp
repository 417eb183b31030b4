#include <troupe/runtime/lanes/striped_stream.hpp>
#include <troupe/runtime/lanes/tcp_lane.hpp>

#include <algorithm>
#include <array>

namespace troupe {
namespace {

/// Below this, a copy costs less than a system call.
constexpr std::size_t small_piece = std::size_t{8} << 10;
static_assert(small_piece <= striped_stream::block_size, "staged bytes must arrive in order");

}  // namespace

tcp_lane::tcp_lane(std::unique_ptr<stream> connection, lane_events& events)
    : connection_{std::move(connection)}, events_{events} {
  connection_->on_ready([this] {
    if (std::exchange(full_, false)) {
      events_.on_room();
    }
    drain();
  });
}

std::size_t tcp_lane::write(std::span<const std::byte> bytes) {
  if (gathered_.size() + bytes.size() > small_piece) {
    return push(bytes);
  }
  gathered_.insert(gathered_.end(), bytes.begin(), bytes.end());
  return bytes.size();
}

void tcp_lane::flush() {
  push({});
}

std::size_t tcp_lane::push(std::span<const std::byte> bytes) {
  std::size_t taken = 0;
  while (connection_ && !full_ && (!gathered_.empty() || taken < bytes.size())) {
    // If the stream has ended, reading finds that out, after the bytes that arrived before.
    const result<std::size_t> count = connection_->write_both(gathered_, bytes.subspan(taken));
    full_ = !count || count.value() == 0;
    if (!full_) {
      const std::size_t early = std::min(count.value(), gathered_.size());
      gathered_.erase(gathered_.begin(), gathered_.begin() + static_cast<std::ptrdiff_t>(early));
      taken += count.value() - early;
    }
  }
  return taken;
}

void tcp_lane::drain() {
  std::array<std::byte, small_piece> staged;
  while (connection_) {
    const std::span<std::byte> landing = events_.landing();
    const bool in_place = is_landing_ || landing.size() >= staged.size();
    const std::span<std::byte> target = in_place ? landing : staged;
    const result<std::size_t> count = connection_->read(target);
    is_landing_ = in_place && count && count.value() < target.size();
    if (!count) {
      events_.on_end(count.failure());
    }
    if (!count || count.value() == 0) {
      return;
    }
    events_.on_bytes(target.first(count.value()));
  }
}

}  // namespace troupe
