#pragma once

#include <troupe/messages/membership.pb.h>
#include <troupe/runtime/environment.hpp>
#include <troupe/runtime/node.hpp>
#include <troupe/runtime/settings/job_settings.hpp>

#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <typeindex>
#include <vector>

namespace troupe {

class caf_host;
class link;
class link_table;
class router;
class timeline;

/// What a `node` is a handle to. Clients keep it alive, so that using one after its node has left the job is
/// an error and not a crash. Unless they say otherwise, the functions need the baton (see `node_access`).
class node_core final : public std::enable_shared_from_this<node_core> {
public:
  /// Joins a job. A launcher returns as soon as it listens, and a member when it is linked to all the others.
  [[nodiscard]] static node start(std::shared_ptr<environment> home, job_settings job,
                                  const node_options& options = {});

  /// If set, what `node::join` does on this thread. The simulator sets it.
  [[nodiscard]] static std::function<node(const node_options&)>& join_override();

  node_core(std::shared_ptr<environment> home, job_settings job, node_options options);
  ~node_core();

  /// These six need no baton.
  [[nodiscard]] static node_core& of(const node& handle);
  [[nodiscard]] node& handle() noexcept { return handle_; }
  [[nodiscard]] const std::shared_ptr<environment>& home() const noexcept { return home_; }
  /// Its `id` needs the baton, and so does a copy: a head may learn that from its first member.
  [[nodiscard]] const job_settings& job() const noexcept { return job_; }
  [[nodiscard]] const node_options& options() const noexcept { return options_; }
  [[nodiscard]] const proto::Member& self() const noexcept { return self_; }

  /// The error of using a node that has left the job.
  [[nodiscard]] static error gone() { return {errc::invalid_state, "this node has left the job"}; }

  /// Neither needs the baton. With it, `actor` defaults to the one that is running.
  [[nodiscard]] bool logs(log_level level) const noexcept { return level >= job_.log; }
  void log(log_level level, std::string_view text, std::string_view actor = {}) const;

  [[nodiscard]] bool has_messaging() const noexcept { return router_ != nullptr; }
  [[nodiscard]] router& messaging() const;
  [[nodiscard]] link_table& links() const;

  /// The id of the node on which membership lives.
  [[nodiscard]] std::uint64_t head() const noexcept { return head_; }

  [[nodiscard]] bool head_fell_silent() const noexcept { return head_fell_silent_; }
  /// The members that this node is linked to, and itself if it has a rank, by rank.
  [[nodiscard]] std::map<int, proto::Member> members() const;

  /// Fails, with the reason, if the rank is not in the job.
  [[nodiscard]] result<std::uint64_t> node_of_rank(int rank) const;

  /// Null for this node's own rank. Throws if the rank is not in the job.
  [[nodiscard]] const link* link_to(int rank) const;

  /// The id of the node that listens at `address`, once there is a link to it. It may be of another job, and
  /// is tried for a while if it does not listen yet.
  [[nodiscard]] future<std::uint64_t> reach(const std::string& address);

  /// Zeros that peers on this host can use in place when they are lent.
  [[nodiscard]] array allocate_shared(array_spec spec);

  /// Every rank's `value`, once all have called with the same key. Unless `survivors` is set it fails if a
  /// rank is gone, and has the node's time limit. Needs no baton.
  [[nodiscard]] future<std::vector<std::string>> gather(const std::string& key, std::string value,
                                                        bool survivors = false);

  /// For a launcher: tells membership that a process has ended, and lists who has gone, earliest first.
  /// Neither needs the baton.
  void report_exit(int rank, std::int64_t pid, const std::string& how);
  [[nodiscard]] proto::Departures departures();

  /// For a launcher: its ranks, once all the hosts that the job starts on have asked. Needs no baton.
  [[nodiscard]] proto::Reserved reserve_ranks(proto::Reserve request);

  /// For a head that has started without knowing it.
  void learn_size(int size) noexcept { job_.size = size; }

  [[nodiscard]] int members_lost() const noexcept { return members_lost_; }
  [[nodiscard]] bool has_had_members() const noexcept {
    return departed_.upper_bound(launcher_rank) != departed_.end();
  }

  /// In rank 0 under a scheduler, the node that holds the head. Its end waits for the other ranks.
  [[nodiscard]] std::optional<node> take_held_head() {
    std::optional<node> taken = std::move(held_head_);
    held_head_.reset();
    return taken;
  }

  /// The node does not leave before this is ready.
  void linger(future<void> until);

  void report_recovery(int rank);
  [[nodiscard]] future<loss> next_loss();

  /// Membership has dropped a member.
  void on_dropped(const proto::Departure& departure);
  std::function<void(const proto::Departure&)> on_drop;  ///< For a launcher.

  /// For a visitor: a node of another job has gone, with a goodbye or without.
  std::function<void(bool said_goodbye)> on_guest_gone;

  /// On the head: whom the job has yet to start with.
  struct {
    std::vector<int> ranks;
    int hosts = 0;
  } missing;

  struct {
    std::int64_t entered = 0;
    std::int64_t passed = 0;
  } barriers;

  /// The node's one `Service`, made when first asked for and destroyed when the node leaves.
  template <class Service>
  [[nodiscard]] Service& service() {
    std::ignore = messaging();
    std::shared_ptr<void>& slot = services_[typeid(Service)];
    if (!slot) {
      slot = std::make_shared<Service>();
    }
    return *static_cast<Service*>(slot.get());
  }

  /// A future that has its outcome already.
  template <class T>
  [[nodiscard]] future<T> ready(result<T> outcome) const {
    const auto state = std::make_shared<detail::future_state<T>>(home_);
    state->complete(std::move(outcome));
    return future<T>{state};
  }

  /// Stops the actors, says goodbye and lets go of everything. Call it without the baton.
  void leave() noexcept;

private:
  using dial_function = std::function<void(std::function<void(link&, const result<void>&)>)>;

  /// Dials until someone greets or `linked` runs out of time, and then completes it with what `on_open` does.
  void keep_dialling(const std::string& address, const dial_function& dial,
                     const std::shared_ptr<detail::future_state<void>>& linked,
                     const std::function<void(link&)>& on_open, int hang_ups = 0);
  void dial_head(const std::shared_ptr<detail::future_state<void>>& linked);
  void start_head();
  void connect();
  void serve_as_head();
  [[nodiscard]] std::string listen_as_member(const link& to_head);
  void dial_member(const proto::Member& member, bool as_newcomer);
  void link_up(const proto::Roster& roster);
  void on_unreachable(const proto::Member& member, const error& cause, bool is_newcomer);
  void check_meshed();
  void report(proto::Departure departure);
  void on_link_closed(link& closed, const error& reason);
  void close_boxes();
  void say_goodbye();
  void close_links();
  void release();

  std::shared_ptr<environment> home_;
  job_settings job_;
  node_options options_;
  proto::Member self_;
  node handle_;
  std::unique_ptr<caf_host> caf_;
  std::unique_ptr<link_table> links_;
  std::unique_ptr<router> router_;
  std::unique_ptr<timeline> timeline_;
  std::optional<node> held_head_;  // Under a launcher that is not ours, in rank 0.
  std::map<std::type_index, std::shared_ptr<void>> services_;

  std::uint64_t head_ = 0;
  std::optional<error> cut_off_;      // Why this node is no longer in a job.
  std::map<int, error> departed_;     // Why there is no link to a rank.
  std::set<std::uint64_t> unlinked_;  // Members that joining still waits for.
  std::shared_ptr<detail::future_state<void>> meshed_;
  bool head_fell_silent_ = false;
  int lingering_ = 0;
  int members_lost_ = 0;
  std::deque<loss> losses_;
  std::deque<std::shared_ptr<detail::future_state<loss>>> loss_watchers_;
};

/// A node's core, with its baton.
class node_access {
public:
  explicit node_access(const node& handle) : core_{node_core::of(handle)}, guard_{core_.home().get()} {}

  node_core* operator->() const noexcept { return &core_; }

private:
  node_core& core_;
  detail::baton_guard guard_;
};

}  // namespace troupe
