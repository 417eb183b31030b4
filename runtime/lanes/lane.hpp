#pragma once

#include <troupe/messages/array.hpp>
#include <troupe/messages/schemas/wire.pb.h>
#include <troupe/messages/text/fail.hpp>
#include <troupe/runtime/lanes/segment_exchange.hpp>

#include <cstddef>
#include <span>
#include <string_view>

namespace troupe {

/// What a lane tells the link that owns it.
class lane_events {
public:
  virtual ~lane_events() = default;

  /// The next bytes from the peer, valid during the call.
  virtual void on_bytes(std::span<const std::byte> bytes) = 0;

  /// A write that fell short can go on.
  virtual void on_room() = 0;

  /// Where the next bytes belong. A lane may put them there itself before it calls `on_bytes`.
  [[nodiscard]] virtual std::span<std::byte> landing() = 0;

  /// Only from a lane with a stream of its own, after its last bytes.
  virtual void on_end(const error& reason) = 0;
};

/// An ordered pipe of bytes to one peer, with a bounded capacity. Frames travel through it (framing.hpp).
class lane {
public:
  virtual ~lane() = default;

  [[nodiscard]] virtual std::string_view name() const = 0;

  /// Takes as many bytes as there is room for, and returns how many. They may wait until `flush`.
  virtual std::size_t write(std::span<const std::byte> bytes) = 0;
  virtual void flush() = 0;

  /// Delivers what has arrived and has not been noticed yet.
  virtual void drain() {}

  /// No events follow.
  virtual void close() {}

  /// Null unless the peer can use arrays from `segment_table::allocate` in place.
  [[nodiscard]] virtual segment_exchange* segments() { return nullptr; }
};

}  // namespace troupe
