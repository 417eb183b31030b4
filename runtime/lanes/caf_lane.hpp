#pragma once

#include <troupe/runtime/caf/channel.hpp>
#include <troupe/runtime/lanes/lane.hpp>

#include <algorithm>
#include <vector>

namespace troupe {

/// The lane that always works: chunks inside CAF messages. CAF's mailboxes and write buffers have no bound,
/// so the sender keeps to a window that the receiver reopens with credit.
class caf_lane final : public lane {
public:
  static constexpr std::size_t chunk_size = std::size_t{256} << 10;
  static constexpr std::size_t window = 8 * chunk_size;

  caf_lane(channel& carrier, lane_events& events) : carrier_{carrier}, events_{events} {}

  [[nodiscard]] std::string_view name() const override { return "caf"; }

  std::size_t write(std::span<const std::byte> bytes) override {
    const std::size_t taken = std::min(bytes.size(), credit_);
    credit_ -= taken;
    for (bytes = bytes.first(taken); !bytes.empty();) {
      const auto part = bytes.first(std::min(bytes.size(), chunk_size - chunk_.size()));
      chunk_.insert(chunk_.end(), part.begin(), part.end());
      bytes = bytes.subspan(part.size());
      if (chunk_.size() == chunk_size) {
        flush();
      }
    }
    return taken;
  }

  void flush() override {
    if (!chunk_.empty()) {
      proto::LinkPacket packet;
      packet.set_chunk(true);
      carrier_.send(packet, std::exchange(chunk_, {}));
    }
  }

  /// Takes a chunk or a credit from the channel.
  void receive(const proto::LinkPacket& packet, std::span<const std::byte> bytes) {
    if (packet.has_credit()) {
      credit_ += packet.credit();
      events_.on_room();
      return;
    }
    owed_ += bytes.size();
    if (owed_ >= window / 4) {
      proto::LinkPacket credit;
      credit.set_credit(std::exchange(owed_, 0));
      carrier_.send(credit, {});
    }
    events_.on_bytes(bytes);
  }

private:
  channel& carrier_;
  lane_events& events_;
  std::vector<std::byte> chunk_;
  std::size_t credit_ = window;
  std::size_t owed_ = 0;
};

}  // namespace troupe
