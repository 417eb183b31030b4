#pragma once

#include <troupe/runtime/os/descriptor.hpp>

#include <cstdint>
#include <functional>
#include <memory>
#include <unordered_map>
#include <vector>

namespace troupe {

/// Calls back when a descriptor becomes readable or writable. Edge-triggered: a callback must read or write
/// until the kernel says to wait.
class poller {
public:
  /// Watches a descriptor until it is destroyed, which must happen before the descriptor is closed.
  using subscription = std::shared_ptr<void>;

  poller();

  [[nodiscard]] subscription watch(int number, std::function<void()> callback, bool for_writing);

  /// Sleeps for up to `milliseconds` (-1 is forever), and returns what to pass to `dispatch`. Needs no loop
  /// lock.
  [[nodiscard]] std::vector<std::uint64_t> wait(int milliseconds);

  void dispatch(const std::vector<std::uint64_t>& events);

  /// Ends a `wait`. Needs no loop lock.
  void interrupt();

private:
  descriptor epoll_;
  descriptor interrupter_;
  std::unordered_map<std::uint64_t, std::function<void()>> callbacks_;
  std::uint64_t watched_ = 0;
  subscription interruptions_;
};

}  // namespace troupe
