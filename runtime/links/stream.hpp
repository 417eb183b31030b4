#pragma once

#include <troupe/messages/error.hpp>
#include <troupe/runtime/time.hpp>

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string>

namespace troupe {

class segment_exchange;

/// A reliable, ordered, two-way stream of bytes that never blocks: a socket, or a simulated one. Destroying
/// it closes it.
class stream {
public:
  virtual ~stream() = default;

  /// Both return how many bytes they moved, which is 0 if they would have to wait, or why the stream has
  /// ended.
  virtual result<std::size_t> read(std::span<std::byte> target) = 0;
  virtual result<std::size_t> write(std::span<const std::byte> source) = 0;

  /// Writes from `first` and then from `second`, at one go where that is cheaper. One may be empty.
  virtual result<std::size_t> write_both(std::span<const std::byte> first,
                                         std::span<const std::byte> second) {
    return write(first.empty() ? second : first);
  }

  /// `callback` runs when a read or write that returned 0 may do better. It may destroy the stream.
  virtual void on_ready(std::function<void()> callback) = 0;

  /// The host part of this end's address, as `environment::listen` takes it.
  [[nodiscard]] virtual std::string local_host() const = 0;

  /// Whether its bytes stay off the network. Ask once it is connected.
  [[nodiscard]] virtual bool stays_on_host() const { return false; }

  /// Whether it has been reset, or has given up on its peer. Bytes may still be there to read.
  [[nodiscard]] virtual bool is_broken() const { return false; }

  /// Asks that lost bytes be sent again at least this often. The stream may end after 15 tries in vain.
  virtual void retry_every(duration /*longest*/) {}

  /// Null, except between simulated nodes that share memory.
  [[nodiscard]] virtual std::shared_ptr<segment_exchange> segments() { return nullptr; }
};

/// Accepts streams until it is destroyed.
class listener {
public:
  using accept_function = std::function<void(std::unique_ptr<stream>)>;

  virtual ~listener() = default;

  /// HOST:PORT, with the port that the system picked.
  [[nodiscard]] virtual std::string address() const = 0;
};

}  // namespace troupe
