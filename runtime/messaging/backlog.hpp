#pragma once

#include <troupe/runtime/time.hpp>

#include <cstddef>

namespace troupe {

/// A node's unanswered calls to one receiver, and how many of them are too many.
///
/// A receiver may hold its calls until more have come, as a stage of a pipeline does. So the limits can be
/// *stretched*. Each stretch takes twice as long a silence as the last, which keeps the backlog of a receiver
/// that is only slow in proportion to the time that it takes for a call.
class backlog {
public:
  struct amount {
    std::size_t calls = 0;
    std::size_t bytes = 0;
  };

  static constexpr std::size_t max_stretch = 32;

  void add(std::size_t bytes) { load_ = {load_.calls + 1, load_.bytes + bytes}; }
  void remove(std::size_t bytes) { load_ = {load_.calls - 1, load_.bytes - bytes}; }
  [[nodiscard]] const amount& load() const noexcept { return load_; }

  /// Whether its senders have to wait.
  [[nodiscard]] bool is_full(const amount& limits) const { return reaches(limits, stretch_); }

  /// Whether a sender that cannot wait is refused.
  [[nodiscard]] bool overflows(const amount& limits) const { return reaches(limits, 2 * max_stretch); }

  /// For how long an idle receiver must have answered nothing before a stretch.
  [[nodiscard]] duration patience() const { return std::chrono::milliseconds{250} * stretch_; }

  /// Doubles the limits for good. False if they are at their most.
  bool stretch() {
    const bool can = stretch_ < max_stretch;
    stretch_ *= can ? 2 : 1;
    return can;
  }

private:
  [[nodiscard]] bool reaches(const amount& limits, std::size_t factor) const {
    return (load_.calls >= limits.calls && load_.calls / factor >= limits.calls) ||
           (load_.bytes >= limits.bytes && load_.bytes / factor >= limits.bytes);
  }

  amount load_;
  std::size_t stretch_ = 1;
};

}  // namespace troupe
