#pragma once

#include <troupe/messages/schemas/status.pb.h>
#include <troupe/runtime/loop/environment.hpp>

#include <optional>
#include <string>

namespace troupe {

/// How far the head's clock is ahead of this node's, from readings that took some time to fetch.
class clock_estimate {
public:
  void take(time_point asked, time_point reading, time_point answered);

  /// Zero if the clocks may be one and the same.
  [[nodiscard]] duration offset() const { return std::chrono::abs(offset_) <= doubt_ ? duration{} : offset_; }

private:
  duration offset_{};
  duration doubt_{};
  std::optional<time_point> taken_;
};

/// Records what one node does, and sends it to the job's observer now and then. It needs the loop lock.
class timeline {
public:
  /// Beyond this many that wait to be sent, spans are left out.
  static constexpr int max_spans = 200'000;

  /// The environment's `recorder` points to it while it records.
  explicit timeline(node& home);
  ~timeline();

  timeline(const timeline&) = delete;
  timeline& operator=(const timeline&) = delete;

  /// Spans of one row must not overlap. `number` is a step's or a call's.
  void add(std::string row, std::string name, time_point start, time_point end,
           std::optional<std::int64_t> number = {});

  /// Sends the rest, and stops.
  void finish(duration limit);

private:
  void send();
  void on_sent(const result<void>& outcome);

  node& home_;
  proto::TimelinePart part_;
  clock_estimate clock_;
  std::optional<time_point> full_since_;
  std::optional<event_loop::timer> timer_;
  bool sending_ = false;
};

}  // namespace troupe
