#pragma once

#include <troupe/cli/launch/launcher.hpp>
#include <troupe/cli/train/monitor.hpp>
#include <troupe/cli/train/progress_display.hpp>

#include <cstdint>
#include <functional>
#include <optional>
#include <set>
#include <utility>
#include <vector>

namespace troupe::cli {

/// What the head of `troupe train` has heard from its director and its workers. It shows each thing once,
/// though every trainer reports it.
class job_progress {
public:
  job_progress(job_outline outline, progress_display& display)
      : outline_{std::move(outline)}, display_{display} {}

  void take(const job_notice& notice);
  /// Throws if it is a first cause of failure.
  void take(const message<proto::TrainReport>& report);

  [[nodiscard]] bool started() const noexcept { return started_; }
  [[nodiscard]] bool ended() const noexcept { return ended_; }
  [[nodiscard]] const std::optional<message<proto::TrainReport>>& done() const noexcept { return done_; }
  /// The director's word. A worker's may still say it better.
  [[nodiscard]] const std::optional<error>& failure() const noexcept { return failure_; }
  [[nodiscard]] const std::optional<error>& last_loss() const noexcept { return last_loss_; }
  [[nodiscard]] bool last_save_failed() const noexcept { return last_save_failed_; }

private:
  void take(const proto::RunEvent& event);
  void lose(const proto::Member& member, const std::string& reason, bool has_left);

  job_outline outline_;
  progress_display& display_;
  bool started_ = false;
  bool ended_ = false;
  std::vector<std::function<void()>> after_start_;
  std::set<std::pair<int, std::int64_t>> gone_;  // By rank and pid.
  std::int64_t epochs_shown_ = 0;
  bool last_save_failed_ = false;
  std::optional<message<proto::TrainReport>> done_;
  std::optional<error> failure_;
  std::optional<error> last_loss_;
};

}  // namespace troupe::cli
