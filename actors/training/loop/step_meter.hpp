#pragma once

#include <troupe/actors/training/training.hpp>
#include <troupe/messages/schemas/status.pb.h>

#include <cstdint>
#include <mutex>

namespace troupe {

/// How a training loop spends its time, for the job's status. The loop's thread tells it, and the node's
/// asks.
class step_meter {
public:
  struct stretch {
    time_point start;
    time_point end;
  };

  /// A trainer waits for those that are more than `lead` steps behind it.
  step_meter(std::int64_t lead, time_point now) : lead_{lead}, since_{now}, older_{now}, newer_{now} {}

  /// The loop has handed in a step, or has been given the next. Both return the stretch that this ends.
  stretch pushed(std::int64_t samples, time_point now);
  stretch resumed(const training_progress& progress, time_point now);

  void describe(proto::NodeStatus& status, time_point now) const;

private:
  /// Rates are taken over one to two of these, or over whole steps that are longer.
  static constexpr duration window = std::chrono::seconds{2};

  struct totals {
    time_point when;
    std::int64_t steps = 0;
    std::int64_t samples = 0;
    duration computing{};
  };

  std::int64_t lead_;
  mutable std::mutex mutex_;
  training_progress progress_;
  bool is_waiting_ = false;
  time_point since_;
  duration waiting_{};
  totals older_;
  totals newer_;
  totals now_;
};

}  // namespace troupe
