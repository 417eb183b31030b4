#pragma once

#include <troupe/cli/data/dataset.hpp>
#include <troupe/cli/launch/launcher.hpp>
#include <troupe/cli/train/monitor.hpp>

#include <memory>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

namespace troupe::cli {

/// Takes reports from the monitor to the main thread, which alone prints: a slow terminal must not hold up
/// membership.
class report_queue {
public:
  void push(message<proto::TrainReport> added) {
    const std::lock_guard lock{mutex_};
    if (!reports_.empty() && reports_.back().body.kind() == proto::TrainReport::PROGRESS) {
      reports_.pop_back();
    }
    reports_.push_back(std::move(added));
  }

  std::vector<message<proto::TrainReport>> take() {
    const std::lock_guard lock{mutex_};
    return std::exchange(reports_, {});
  }

private:
  std::mutex mutex_;
  std::vector<message<proto::TrainReport>> reports_;
};

/// One launcher of `troupe train`. It *leads* while it has the role of head, and else *accompanies* the job.
struct train_host {
  explicit train_host(const train_flags& given)
      : flags{given}, job{given.launch, "train", given.trainers + given.shards} {}

  /// Starts the monitor on a head of this launcher's.
  monitor_actor start_monitor(node& head) {
    return spawn_monitor(head, plan, [this](message<proto::TrainReport> received) {
      reports.push(std::move(received));
      job.children().wake();
    });
  }

  /// Like the launcher's, and notes how its processes end.
  [[nodiscard]] child_event next_event(std::optional<duration> limit = std::nullopt) {
    child_event event = job.next_event(limit);
    if (const auto* ended = std::get_if<child_exit>(&event)) {
      any_finished = any_finished || ended->succeeded();
      failed = ended->succeeded() ? failed : *ended;
    }
    return event;
  }

  train_flags flags;
  proto::TrainJob plan;
  report_queue reports;
  std::vector<job_notice> unshown;  ///< What it has heard just before it began to lead.
  std::optional<child_exit> failed;
  bool any_finished = false;
  launcher job;  ///< Last, since its threads use the rest.
};

// Each returns true when the job is done, and false when it is the other's turn. They throw if it fails.
[[nodiscard]] bool lead(train_host& host, bool has_no_trainer);
[[nodiscard]] bool accompany(train_host& host);

/// `troupe train --join`: fetches the plan, and starts this host's processes.
void join_training(train_host& host, dataset& data);

}  // namespace troupe::cli
