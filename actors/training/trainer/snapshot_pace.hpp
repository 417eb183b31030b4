#pragma once

#include <troupe/messages/schemas/training.pb.h>
#include <troupe/runtime/time.hpp>

#include <algorithm>
#include <chrono>
#include <cstdint>

namespace troupe {

/// After which steps the first trainer asks for a snapshot.
///
/// That needs a step after which all trainers wait for each other. Under sync every step is one. Otherwise
/// they hold *meetings*, about twice an interval, and at each the first trainer names the step of the next.
class snapshot_pace {
public:
  snapshot_pace(duration interval, bool is_sync, std::int64_t steps, time_point now)
      : interval_{interval},
        is_sync_{is_sync},
        meeting_{steps + 1},
        last_meeting_{now},
        last_snapshot_{now} {}

  [[nodiscard]] bool meets_after(std::int64_t steps) const noexcept { return is_sync_ || steps == meeting_; }

  [[nodiscard]] bool take_if_due(time_point now) {
    const bool due = hurry_ || now - last_snapshot_ >= interval_;
    last_snapshot_ = due ? now : last_snapshot_;
    return due;
  }

  /// 0 unless this step ends in a meeting.
  [[nodiscard]] std::int64_t name_meeting(std::int64_t steps, time_point now) {
    if (is_sync_ || steps != meeting_) {
      return 0;
    }
    const std::chrono::duration<double> passed = std::max(now - last_meeting_, duration{1});
    const double growth = std::min(interval_ / passed / 2, 4.0);
    gap_ = std::max<std::int64_t>(static_cast<std::int64_t>(static_cast<double>(gap_) * growth), 1);
    last_meeting_ = now;
    return steps + gap_;
  }

  void applied(std::int64_t steps, const proto::StepTaken& taken) {
    hurry_ = taken.hurry();
    meeting_ = steps == meeting_ ? taken.next_meeting() : meeting_;
  }

private:
  duration interval_;
  bool is_sync_;
  bool hurry_ = false;
  std::int64_t meeting_;
  std::int64_t gap_ = 1;
  time_point last_meeting_;
  time_point last_snapshot_;
};

}  // namespace troupe
