#pragma once

#include <troupe/messages/schemas/membership.pb.h>
#include <troupe/runtime/links/link_setup.hpp>
#include <troupe/runtime/node/job_view.hpp>

#include <set>

namespace troupe {

/// Makes a node's links: to its head, to the other members, and to nodes of other jobs.
class joiner {
public:
  joiner(node_core& core, job_view& job) : core_{core}, job_{job} {}

  /// For the head, with the loop lock.
  void listen_as_head();

  /// For any other node, with the loop lock. It tries until the connect timeout, and then listens if it may.
  [[nodiscard]] future<void> dial_head();

  /// Without the loop lock. Returns when the job has formed, and this node is linked to all its members.
  void enter_job();

  /// Dials a head that has followed another, once. Needs the loop lock.
  [[nodiscard]] future<void> dial_next_head();

  /// The host at which this node listens, or would as a head.
  [[nodiscard]] const std::string& own_host() const noexcept { return own_host_; }
  [[nodiscard]] bool has_joined() const noexcept { return has_joined_; }

  /// Without the loop lock. From now on the job's log lists this launcher among the heirs.
  void stand_by();

  /// Call it with the loop lock when a link has opened or ended, or a member has been dropped.
  void check_linked();

  /// The id of the node that listens at `address`, once there is a link to it. It may be of another job, and
  /// is tried for a while if it does not listen yet. Needs the loop lock.
  [[nodiscard]] future<std::uint64_t> reach(const std::string& address);

private:
  using linking = std::shared_ptr<detail::future_state<std::uint64_t>>;

  /// Dials until someone answers or the time is up. It gives the peer's id, after a call of `on_open`.
  [[nodiscard]] future<std::uint64_t> connect(const link_setup::dial_options& options,
                                              const std::function<void(link&)>& on_open);
  void keep_dialling(const link_setup::dial_options& options, const std::function<void(link&)>& on_open,
                     const linking& linked, int hang_ups);
  [[nodiscard]] std::string listen_as_member();
  [[nodiscard]] std::string listen_in_range(const std::string& host);
  [[nodiscard]] std::string listen_as_successor();
  [[nodiscard]] proto::Roster ask_to_join(bool is_heir);
  [[nodiscard]] std::string await_living_head(std::string address, bool is_heir);
  void follow_redirection(const std::string& address);
  void dial_member(const proto::Member& member, int stripes, bool as_newcomer);
  void link_up(const proto::Roster& roster);
  void ask_later_who_has_left();
  void stop_waiting_for_leavers(const proto::Departures& all);
  void on_unreachable(const proto::Member& member, const error& cause, bool is_newcomer);

  node_core& core_;
  job_view& job_;
  std::string own_host_;
  bool has_joined_ = false;
  std::set<std::uint64_t> unlinked_;  // Members that joining still waits for.
  std::shared_ptr<detail::future_state<void>> all_linked_;
  event_loop::timer next_asking_;
};

}  // namespace troupe
