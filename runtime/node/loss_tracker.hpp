#pragma once

#include <troupe/messages/schemas/membership.pb.h>
#include <troupe/runtime/node.hpp>

#include <deque>
#include <set>
#include <vector>

namespace troupe {

class link;
struct link_end;

/// What a node does when another goes: it tells membership of links that end, and acts on membership's
/// verdicts. It needs the loop lock.
class loss_tracker {
public:
  explicit loss_tracker(node_core& core) : core_{core} {}

  void on_link_closed(link& closed, const link_end& end);

  /// Membership has dropped a member.
  void on_dropped(const proto::Departure& departure);

  void report(proto::Departure departure);

  /// Tells a new head of those in its record whom this node knows to be gone.
  void repeat_reports(const proto::JobRecord& record);

  /// Membership has listed all departures so far. To a node that has just joined, none is news.
  void catch_up(const proto::Roster& roster, bool has_just_joined);

  /// This node is no longer in a job.
  void cut_off(const error& cause);
  void note_silent_head() noexcept { head_fell_silent_ = true; }

  [[nodiscard]] future<loss> next_loss();
  void fail_watchers(const error& cause);

  [[nodiscard]] int members_lost() const noexcept { return members_lost_; }
  [[nodiscard]] bool head_fell_silent() const noexcept { return head_fell_silent_; }
  [[nodiscard]] bool head_has_left() const noexcept { return head_has_left_; }

  /// For a launcher.
  void listen_for_drops(std::function<void(const proto::Departure&)> listener) {
    on_drop_ = std::move(listener);
  }

  /// For a visitor: a node of another job has gone, with a goodbye or without.
  void listen_for_guests(std::function<void(bool said_goodbye)> listener) {
    on_guest_gone_ = std::move(listener);
  }

private:
  void forget_ended_watchers();

  node_core& core_;
  int members_lost_ = 0;
  bool head_fell_silent_ = false;
  bool head_has_left_ = false;
  std::vector<proto::Departure> witnessed_;  // And not yet announced by membership.
  std::set<std::uint64_t> announced_;
  std::deque<loss> untold_;
  std::deque<std::shared_ptr<detail::future_state<loss>>> watchers_;
  std::function<void(const proto::Departure&)> on_drop_ = [](const proto::Departure&) {};
  std::function<void(bool)> on_guest_gone_ = [](bool) {};
};

}  // namespace troupe
