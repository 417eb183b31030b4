#pragma once

// CAF's network layer as a link sees it.

#include <troupe/messages/wire.pb.h>
#include <troupe/runtime/stream.hpp>

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

namespace troupe {

class channel_events {
public:
  virtual ~channel_events() = default;

  /// Only on the side that dialled, which sends the first packet.
  virtual void on_connected() = 0;
  virtual void on_packet(const proto::LinkPacket& packet, std::span<const std::byte> bytes) = 0;

  /// Follows every packet that arrived.
  virtual void on_disconnected(const error& reason) = 0;
};

/// A pair of CAF actors, one on each node, that exchange packets over one stream.
class channel {
public:
  virtual ~channel() = default;

  virtual void send(const proto::LinkPacket& packet, std::vector<std::byte> bytes) = 0;

  /// Closes the stream at once. No events follow.
  virtual void close() = 0;
};

class channel_factory {
public:
  virtual ~channel_factory() = default;

  /// Hands an authenticated stream to CAF.
  [[nodiscard]] virtual std::unique_ptr<channel> open(std::unique_ptr<stream> connection, bool dialled,
                                                      channel_events& events) = 0;
};

}  // namespace troupe
