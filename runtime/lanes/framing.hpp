#pragma once

// Whole messages over a lane's bytes. wire.proto gives the layout.

#include <troupe/messages/arrays/buffer_pool.hpp>
#include <troupe/runtime/lanes/lane.hpp>
#include <troupe/runtime/links/parcel.hpp>

#include <array>
#include <deque>
#include <functional>
#include <string>
#include <vector>

namespace troupe {

/// The most that a frame's header and body may hold together. Arrays have no limit.
inline constexpr std::size_t max_frame_head = std::size_t{64} << 20;

/// Throws if a message of that many bytes, apart from its arrays' elements, cannot travel.
void check_message_size(std::size_t size);

struct frame {
  proto::Frame header;
  std::string_view body;
  std::vector<array> arrays;
};

class frame_writer {
public:
  /// Begins a frame and queues the rest, which keeps `arrays` alive until they are written. Those that the
  /// peer will use in place are added to `loans`. Throws if the body is too large.
  std::size_t add(lane& pipe, const segment_table& segments, proto::Frame header, std::string_view body,
                  std::span<const array> arrays, std::vector<segment_loan>& loans);

  /// Writes a parcel of `head` and `payload`, and queues a copy of what the lane does not take. Both return
  /// how many bytes the lane will carry.
  std::size_t write_parcel(lane& pipe, parcel_router::box_id box, std::span<const std::byte> head,
                           std::span<const std::byte> payload);

  /// Writes as much as the lane takes, and leaves the flush to the caller.
  void pump(lane& pipe);

  /// Replaces each lent array in the queue with a copy.
  void copy_lent();

  [[nodiscard]] bool has_backlog() const noexcept { return !queue_.empty(); }

private:
  struct piece {
    std::string head;
    array memory;  // Used if `head` is empty.
  };

  void write_or_copy(lane& pipe, std::initializer_list<std::span<const std::byte>> parts);

  std::deque<piece> queue_;
  std::size_t written_ = 0;  // Of the first piece.
};

class frame_reader {
public:
  /// Calls `deliver` for each frame that `bytes` completes, and hands each parcel to `parcels`. Throws on a
  /// malformed frame.
  void feed(lane& pipe, std::span<const std::byte> bytes, parcel_router& parcels,
            const std::function<void(frame&)>& deliver);

  /// Where the next bytes go.
  [[nodiscard]] std::span<std::byte> landing(const parcel_router& parcels);

private:
  enum class stage : std::uint8_t { sizes, head, arrays, parcel_head, parcel, parcel_in_place };

  void read_sizes(parcel_router& parcels);
  void read_parcel_head(parcel_router& parcels);
  void read_head(lane& pipe);
  [[nodiscard]] parcel_router::box_id box() const;
  void expect_sizes();

  stage stage_ = stage::sizes;
  std::array<std::uint32_t, 2> sizes_{};
  array head_ = array::allocate({element_type::uint8, {0}});  // A claim alone touches none of it.
  frame frame_;
  parcel parcel_;
  buffer_pool buffers_;
  std::size_t next_array_ = 0;
  std::span<std::byte> missing_ = std::as_writable_bytes(std::span{sizes_});  // Where the next bytes go.
};

}  // namespace troupe
