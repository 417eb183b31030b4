#pragma once

#include <troupe/messages/schemas/training.pb.h>
#include <troupe/runtime/node.hpp>

#include <memory>
#include <mutex>
#include <optional>

namespace troupe {

/// Whether a run's loop waits for that run, or for another run of its node, or is away in the user's code.
/// The loop tells it, and its trainer asks.
class loop_presence {
public:
  explicit loop_presence(node& home) : program_{program_of(home)} {}

  /// `activity` is a literal, such as "a step".
  void arrive(const char* activity, time_point now) {
    const std::lock_guard lock{program_->mutex};
    activity_ = activity;
    arrived_at_ = program_->arrived_at = now;
    last_absence_ = now - program_->left_at.value_or(now);
    ++program_->calls;
  }

  void leave(time_point now) {
    const std::lock_guard lock{program_->mutex};
    activity_ = nullptr;
    program_->left_at = now;
    --program_->calls;
  }

  [[nodiscard]] proto::Presence describe(time_point now) const {
    const std::lock_guard lock{program_->mutex};
    proto::Presence seen;
    if (activity_ != nullptr) {
      seen.set_waits_in(activity_);
      seen.set_waited_nanoseconds((now - arrived_at_).count());
      seen.set_away_nanoseconds(last_absence_.count());
    } else if (program_->calls > 0) {
      seen.set_waited_nanoseconds((now - program_->arrived_at).count());
    } else {
      seen.set_is_away(true);
      seen.set_away_nanoseconds((now - program_->left_at.value_or(now)).count());
    }
    return seen;
  }

private:
  struct program {
    std::mutex mutex;
    int calls = 0;
    time_point arrived_at;
    std::optional<time_point> left_at;
  };

  [[nodiscard]] static std::shared_ptr<program> program_of(node& home) {
    static const node_local<std::shared_ptr<program>> programs;
    const node_lock lock{home};
    std::shared_ptr<program>& own = programs.on(home);
    return own ? own : own = std::make_shared<program>();
  }

  std::shared_ptr<program> program_;
  const char* activity_ = nullptr;
  time_point arrived_at_;
  duration last_absence_{};
};

}  // namespace troupe
