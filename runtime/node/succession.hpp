#pragma once

#include <troupe/runtime/membership/job_log.hpp>
#include <troupe/runtime/node/job_view.hpp>

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace troupe {

/// What a node does when its head is lost or silent, in a job that has a log. A thread reads the log until
/// that names another head, and links the node to it. If none comes and the node is an heir, the thread
/// starts one in this process, which has the role if it writes the next record.
///
/// The link to a silent head stays open meanwhile, so a head that wakes before anyone has followed it goes
/// on.
///
/// The public functions need the loop lock.
class succession {
public:
  /// For a launcher. `prepare` runs without the loop lock, before a head of this process tries for the role.
  struct hooks {
    std::function<void(node& head)> prepare = [](node&) {};
    std::function<void(bool is_own)> on_new_head = [](bool) {};
  };

  succession(node_core& core, job_view& job) : core_{core}, job_{job} {}

  void set_hooks(hooks given) { hooks_ = std::move(given); }
  void add_recollection(const std::string& key, std::function<std::string()> recollect) {
    recollections_.insert_or_assign(key, std::move(recollect));
  }

  /// These two return whether the node looks for another head.
  bool on_head_lost(const error& cause);
  bool on_silent(std::uint64_t node, const error& cause);

  [[nodiscard]] bool is_headless() const noexcept { return is_headless_; }
  [[nodiscard]] int heads_lost() const noexcept { return heads_lost_; }
  [[nodiscard]] future<void> await_head();
  void fail_waiters(const error& cause);

private:
  /// The wait for the end of one head's term.
  struct vigil {
    std::int64_t term;
    time_point since;
    std::optional<duration> patience;  ///< After which the first heir tries.
  };

  /// What the thread knows of the node at one moment.
  struct situation {
    proto::LogPlace place;
    bool is_linked;
    duration timeout;
    error cause;
  };

  bool start_search(const error& cause);

  // These run on the thread.
  void search();
  /// Nothing if the search is over.
  [[nodiscard]] std::optional<situation> look_around();
  /// Returns whether the node has a head again.
  bool consider(const log_entry& newest, const situation& now, vigil& waiting);
  [[nodiscard]] duration patience_with(const proto::JobRecord& record, const situation& now);
  void take_role(const log_entry& newest, const error& cause);
  void follow(const proto::JobRecord& record);
  [[nodiscard]] std::string address_of_head(const proto::JobRecord& record) const;
  [[nodiscard]] proto::Join returning_request() const;

  node_core& core_;
  job_view& job_;
  hooks hooks_;
  std::map<std::string, std::function<std::string()>> recollections_;
  std::optional<error> cause_;  // Set while the thread searches.
  bool is_headless_ = false;
  int heads_lost_ = 0;
  std::vector<promise<>> waiters_;
};

}  // namespace troupe
