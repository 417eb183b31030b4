#pragma once

#include <troupe/messages/schemas/membership.pb.h>
#include <troupe/runtime/node.hpp>
#include <troupe/runtime/settings/job_settings.hpp>

#include <atomic>
#include <functional>
#include <memory>
#include <thread>

namespace troupe::cli {

/// A launcher that has lost its link to the head tries, on a thread, to come back to the same job as a new
/// node. It gives up at once if the head's host says that no such job is there, and else after `limit`.
class head_redial {
public:
  /// It follows the head wherever the job's `log` says that it is. `on_end` runs on that thread.
  head_redial(job_settings job, proto::LogPlace log, duration limit, std::function<void()> on_end);

  [[nodiscard]] bool has_ended() const noexcept { return has_ended_; }
  /// Once it has ended. Null if it has given up.
  [[nodiscard]] std::unique_ptr<node> take_node() { return std::move(linked_); }

private:
  std::unique_ptr<node> linked_;
  std::atomic<bool> has_ended_ = false;
  std::jthread thread_;  // Last, so that it is joined first.
};

}  // namespace troupe::cli
