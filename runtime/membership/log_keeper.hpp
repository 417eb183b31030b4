#pragma once

#include <troupe/runtime/actor.hpp>
#include <troupe/runtime/membership/job_log.hpp>
#include <troupe/runtime/membership/responder.hpp>

#include <functional>
#include <set>
#include <string>
#include <vector>

namespace troupe {

/// Membership's writer of the job's log. It keeps the rule that *a change is recorded before anyone acts on
/// it*, by holding back what follows from one. While no log is open it holds back nothing.
class log_keeper {
public:
  /// How often a head looks for a knock, and for a folder that has lost its log.
  static constexpr duration knock_interval = std::chrono::milliseconds{500};

  struct events {
    std::function<proto::JobRecord()> describe;  ///< All but its folders.
    std::function<void()> on_moved;              ///< The folders have changed.
    std::function<void(const error&)> on_deposed;
  };

  log_keeper(actor_context& self, events listeners, std::vector<proto::JobRecord::Folder> inherited);

  void open(const proto::OpenLog& request, const deferred<>& call);
  void close(const std::string& run, const deferred<>& call);
  [[nodiscard]] const std::vector<proto::JobRecord::Folder>& folders() const noexcept { return folders_; }

  /// Call it before a change. With a `delay`, the record waits that long.
  void note_change(duration delay = {});

  /// Calls `work` when all changes so far are recorded, and never if this head has been deposed.
  void after_record(std::function<void()> work);

  template <class Reply>
  [[nodiscard]] responder<Reply> after_record(responder<Reply> respond) {
    return [this, respond = std::move(respond)](result<Reply> reply) {
      after_record([respond, reply = std::move(reply)] { respond(reply); });
    };
  }

private:
  struct opening {
    proto::OpenLog request;
    deferred<> call;
  };

  /// One visit to the disk.
  struct batch {
    proto::JobRecord record;
    std::vector<proto::OpenLog> opened;
    std::vector<proto::JobRecord::Folder> closed;
    bool may_give_up;  ///< On a folder that cannot be written.
  };

  struct outcome {
    std::vector<proto::JobRecord::Folder> folders;
    std::set<std::string> refused;  ///< The runs whose folders others have taken first.
    std::vector<error> warnings;
    std::optional<proto::Member> successor;
  };

  [[nodiscard]] static outcome carry_out(disk& files, batch work);
  void write_soon(duration delay);
  void write();
  void conclude(const outcome& done, std::size_t openings, std::size_t closings, std::size_t waiters);
  void on_failure(const error& cause);
  void watch_for_knocks();
  [[nodiscard]] bool is_idle() const noexcept { return !is_due_ && !is_writing_; }

  actor_context& self_;
  events events_;
  std::vector<proto::JobRecord::Folder> folders_;  // Oldest first.
  std::vector<opening> openings_;
  std::vector<std::string> closings_;
  std::set<std::string> closed_runs_;
  std::vector<std::function<void()>> waiters_;
  std::string written_;
  bool is_due_ = false;
  bool is_writing_ = false;
  bool is_watching_ = false;
  time_point not_before_;
  std::optional<time_point> failing_since_;
};

}  // namespace troupe
