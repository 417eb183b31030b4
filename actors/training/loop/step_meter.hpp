#pragma once

#include <troupe/actors/training/training.hpp>
#include <troupe/messages/schemas/status.pb.h>
#include <troupe/messages/schemas/training.pb.h>

#include <cstdint>
#include <mutex>
#include <optional>

namespace troupe {

/// How a training loop spends its time, for the job's status and its share of the slices. The loop's thread
/// tells it, and the node's asks.
class step_meter {
public:
  struct stretch {
    time_point start;
    time_point end;
  };

  /// A trainer waits for those that are more than `lead` steps behind it.
  step_meter(std::int64_t lead, time_point now)
      : lead_{lead}, since_{now}, older_{now}, newer_{now}, reported_{now} {}

  /// The loop has handed in a step, or has been given the next. Both return the stretch that this ends.
  stretch pushed(std::int64_t samples, int slices, time_point now);
  stretch resumed(const training_progress& progress, time_point now);

  /// Since it last gave one. Nothing if that is too short a while to tell, or has had no slice.
  [[nodiscard]] std::optional<proto::Pace> take_pace();
  void describe(proto::NodeStatus& status, time_point now) const;

private:
  /// Rates are taken over one to two of these, or over whole steps that are longer.
  static constexpr duration window = std::chrono::seconds{2};
  static constexpr duration pace_window = std::chrono::milliseconds{500};
  static constexpr std::int64_t pace_steps = 3;

  struct totals {
    time_point when;
    std::int64_t steps = 0;
    std::int64_t samples = 0;
    duration computing{};
    std::int64_t slices = 0;
  };

  std::int64_t lead_;
  mutable std::mutex mutex_;
  training_progress progress_;
  bool is_waiting_ = false;
  time_point since_;
  duration waiting_{};
  totals older_;
  totals newer_;
  totals reported_;
  totals now_;
  int last_slices_ = 0;
};

}  // namespace troupe
