#pragma once

#include <troupe/messages/array.hpp>
#include <troupe/messages/fail.hpp>
#include <troupe/messages/wire.pb.h>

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

  /// Whether the peer can use arrays from `segment_table::allocate` in place.
  [[nodiscard]] virtual bool shares_memory() const { return false; }

  /// If the peer can use a lent array in place, says where in `frame`'s last array header.
  virtual void lend(const array& /*memory*/, proto::Frame& /*frame*/) {}

  /// The array that the peer lent.
  [[nodiscard]] virtual array borrow(const proto::ArrayHeader& /*place*/, array_spec /*spec*/) {
    refuse("the {} lane has no shared memory", name());
  }

  /// The peer has freed one of its segments.
  virtual void forget(std::uint64_t /*segment*/) {}
};

}  // namespace troupe
