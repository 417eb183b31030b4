#pragma once

#include <troupe/runtime/lanes/lane.hpp>
#include <troupe/runtime/links/stream.hpp>

#include <memory>
#include <vector>

namespace troupe {

/// The lane between hosts: a stream of its own, whose flow control is the kernel's. Large pieces go straight
/// from the sender's memory and into the receiver's, and small ones are gathered to save system calls.
/// Over a simulated stream that has segments, it stands in for the shm lane.
class tcp_lane final : public lane {
public:
  tcp_lane(std::unique_ptr<stream> connection, lane_events& events);

  [[nodiscard]] std::string_view name() const override { return segments_ ? "shm" : "tcp"; }
  [[nodiscard]] segment_exchange* segments() override { return segments_.get(); }
  std::size_t write(std::span<const std::byte> bytes) override;
  void flush() override;
  void drain() override;
  void close() override { connection_.reset(); }

private:
  /// Writes what has been gathered and then `bytes`, and returns how many of the latter.
  std::size_t push(std::span<const std::byte> bytes);

  std::unique_ptr<stream> connection_;
  std::shared_ptr<segment_exchange> segments_ = connection_->segments();
  lane_events& events_;
  std::vector<std::byte> gathered_;
  bool full_ = false;        // The stream has refused bytes, and has not called back since.
  bool is_landing_ = false;  // A landing is partly filled. A striped stream may have filled more of it.
};

}  // namespace troupe
