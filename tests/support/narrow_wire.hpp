#pragma once

#include <troupe/runtime/links/stream.hpp>

#include <algorithm>
#include <deque>

namespace troupe::test {

using byte_queue = std::deque<std::byte>;

/// It holds only `capacity` bytes, so that writes have to be tried again.
class narrow_stream : public stream {
public:
  narrow_stream(byte_queue& in, byte_queue& out, std::size_t capacity, bool is_local)
      : in_{in}, out_{out}, capacity_{capacity}, is_local_{is_local} {}

  result<std::size_t> read(std::span<std::byte> target) override {
    if (broken && in_.empty()) {
      return error{errc::lost_peer, "it was reset"};
    }
    const auto count = std::min(std::ssize(target), std::ssize(in_));
    std::copy_n(in_.begin(), count, target.begin());
    in_.erase(in_.begin(), in_.begin() + count);
    return static_cast<std::size_t>(count);
  }

  result<std::size_t> write(std::span<const std::byte> source) override {
    const auto part = source.first(std::min(source.size(), capacity_ - out_.size()));
    out_.insert(out_.end(), part.begin(), part.end());
    return part.size();
  }

  [[nodiscard]] bool is_broken() const override { return broken; }
  void on_ready(std::function<void()> /*callback*/) override {}
  [[nodiscard]] std::string local_host() const override { return {}; }
  [[nodiscard]] bool stays_on_host() const override { return is_local_; }

  bool broken = false;

private:
  byte_queue& in_;
  byte_queue& out_;
  std::size_t capacity_;
  bool is_local_;
};

struct narrow_wire {
  std::size_t capacity = 999;  // Less than a TLS record.
  bool near_sees_loopback = false;
  bool far_sees_loopback = false;
  byte_queue there;
  byte_queue back;
  std::unique_ptr<stream> near = std::make_unique<narrow_stream>(back, there, capacity, near_sees_loopback);
  std::unique_ptr<stream> far = std::make_unique<narrow_stream>(there, back, capacity, far_sees_loopback);
};

}  // namespace troupe::test
