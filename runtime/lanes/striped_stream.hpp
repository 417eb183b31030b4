#pragma once

#include <troupe/messages/threads/thread_pool.hpp>
#include <troupe/runtime/links/stream.hpp>

#include <cstdint>
#include <optional>
#include <vector>

namespace troupe {

/// One stream over several, so that several threads can move and encrypt its bytes.
///
/// The bytes are cut into blocks, which the *stripes* carry in turn, with no header. A large read or write
/// gives each stripe to a thread, and returns when all have done what they can without waiting. So no thread
/// touches the caller's memory between calls, and nothing is copied.
///
/// A stripe may get ahead of the bytes that a call counts, which stop at the first gap. Therefore:
///
/// - After a short write, the next ones must go on with the same bytes.
/// - After a short read of more than a block, the next ones must go on into the rest of the same target.
class striped_stream final : public stream {
public:
  static constexpr std::size_t block_size = std::size_t{64} << 10;

  /// For its threads. It is longer than a collective takes to add up a chunk, between two reads or writes.
  static constexpr std::chrono::microseconds patience{100};

  /// Both ends give their streams in the same order.
  striped_stream(std::vector<std::unique_ptr<stream>> connections, thread_pool& threads);

  result<std::size_t> read(std::span<std::byte> target) override;
  result<std::size_t> write(std::span<const std::byte> source) override { return write_both({}, source); }
  result<std::size_t> write_both(std::span<const std::byte> first,
                                 std::span<const std::byte> second) override;

  void on_ready(std::function<void()> callback) override;
  [[nodiscard]] std::string local_host() const override { return stripes_.front().connection->local_host(); }
  void retry_every(duration longest) override;

private:
  struct stripe {
    std::unique_ptr<stream> connection;
    bool has_news = false;  // It has called back since it was last known to be sound.
  };

  /// Positions count the bytes of the whole stream.
  struct direction {
    struct cursor {
      std::uint64_t next;  // The first byte that its stripe has yet to move.
      std::optional<error> failure;
    };

    std::uint64_t done = 0;  // All before it have been moved and counted.
    std::vector<cursor> cursors;
    bool has_stalled = false;  // The last call found that the network sets the pace.
  };

  /// Moves up to `size` bytes at `offset` of the caller's, as `read` or `write` does.
  using mover = std::function<result<std::size_t>(stream&, std::size_t offset, std::size_t size)>;

  [[nodiscard]] std::size_t stripe_at(std::uint64_t position) const {
    return position / block_size % stripes_.size();
  }

  result<std::size_t> transfer(direction& way, std::size_t size, const mover& move);

  /// Moves one stripe's bytes before `end`, until it would have to wait.
  void advance(direction& way, std::size_t index, std::uint64_t end, const mover& move);

  std::vector<stripe> stripes_;
  thread_pool& threads_;
  direction reading_;
  direction writing_;
};

}  // namespace troupe
