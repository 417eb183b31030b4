#pragma once

#include <troupe/runtime/loop/environment.hpp>
#include <troupe/runtime/node.hpp>
#include <troupe/runtime/node/job_view.hpp>

#include <map>
#include <memory>
#include <optional>
#include <vector>

namespace troupe {

class caf_host;
class http_endpoint;
class joiner;
class link_table;
class loss_tracker;
class name_table;
class offer_table;
class router;
class status_board;
class succession;
class timeline;

/// What every head starts beside membership, whatever program it runs. Each is called with the loop lock.
using head_services = std::vector<void (*)(node& head)>;

/// What a `node` is a handle to: the owner of its parts, which it starts and ends in order. Clients keep it
/// alive, so that using one after its node has left the job is an error and not a crash.
///
/// Only the runtime and the `troupe` command know it. The parts need the loop lock (see `node_access`), and
/// asking for one throws once the node has left.
class node_core final : public std::enable_shared_from_this<node_core> {
public:
  /// Joins a job. A launcher returns as soon as it listens, and a member when it is linked to all the others.
  [[nodiscard]] static node start(std::shared_ptr<environment> loop, job_settings job,
                                  const node_options& options, const head_services& services);

  node_core(std::shared_ptr<environment> loop, job_settings job, node_options options,
            head_services services);
  ~node_core();

  /// The error of using a node that has left the job.
  [[nodiscard]] static error gone() { return {errc::invalid_state, "this node has left the job"}; }

  /// Safe without the loop lock.
  [[nodiscard]] static node_core& of(const node& handle);

  /// Safe without the loop lock.
  [[nodiscard]] node& handle() noexcept { return handle_; }

  /// Safe without the loop lock.
  [[nodiscard]] const std::shared_ptr<environment>& loop() const noexcept { return loop_; }

  /// Safe without the loop lock.
  [[nodiscard]] const node_options& options() const noexcept { return options_; }

  /// Safe without the loop lock. `actor` defaults to the one that is running.
  void log(log_level level, std::string_view text, std::string_view actor = {}) const;

  // These outlast the node's leaving.
  [[nodiscard]] job_view& job() noexcept { return job_; }
  [[nodiscard]] loss_tracker& losses() noexcept { return *losses_; }
  [[nodiscard]] joiner& joining() noexcept { return *joiner_; }
  [[nodiscard]] succession& heads() noexcept { return *succession_; }
  [[nodiscard]] status_board& status() noexcept { return *status_; }

  [[nodiscard]] bool has_left() const noexcept { return router_ == nullptr; }
  [[nodiscard]] router& messaging() const { return part(router_); }
  [[nodiscard]] link_table& links() const { return part(links_); }
  [[nodiscard]] name_table& names() const { return part(names_); }
  [[nodiscard]] offer_table& offers() const { return part(offers_); }

  /// This node's value of a `node_local`, or null.
  [[nodiscard]] std::shared_ptr<void>& local_value(const void* variable);

  /// From now on the node sends the head a timeline.
  void start_tracing();

  /// Starts a second node in this process, as a head with those settings. Call it without the loop lock.
  [[nodiscard]] node start_head(job_settings job);

  /// The head that this process holds beside this node, as rank 0 does under a scheduler. If this node has a
  /// rank, the end of that one waits for the other ranks.
  [[nodiscard]] std::optional<node>& held_head() noexcept { return held_head_; }
  [[nodiscard]] std::optional<node> take_held_head();
  /// One that this process holds already only tells new pods where the job is, and goes on with that.
  void hold_head(node head);

  /// On a head: serves the metrics, if there is an address for them.
  void start_metrics();
  void stop_metrics();

  /// On a head that another has followed: ends its links and its actors.
  void step_down(const error& cause);

  void stay_until(future<void> done);

  /// Stops the actors, says goodbye and lets go of everything. Call it without the loop lock.
  void leave() noexcept;

private:
  template <class Part>
  [[nodiscard]] static Part& part(const std::unique_ptr<Part>& held) {
    return held ? *held : throw gone();
  }

  void join();
  void start_first_head();
  void make_parts();
  void serve_as_head();
  void say_goodbye();
  void close_boxes();
  void close_links();
  void release();

  std::shared_ptr<environment> loop_;
  job_view job_;
  node_options options_;
  head_services services_;
  node handle_;
  std::unique_ptr<loss_tracker> losses_;
  std::unique_ptr<joiner> joiner_;
  std::unique_ptr<succession> succession_;
  std::unique_ptr<status_board> status_;
  std::unique_ptr<caf_host> caf_;
  std::unique_ptr<link_table> links_;
  std::unique_ptr<router> router_;
  std::unique_ptr<name_table> names_;
  std::unique_ptr<offer_table> offers_;
  std::unique_ptr<timeline> timeline_;
  std::unique_ptr<http_endpoint> metrics_;
  std::optional<node> held_head_;
  std::optional<node> redirecting_head_;
  std::map<const void*, std::shared_ptr<void>> local_values_;
  int reasons_to_stay_ = 0;
};

/// A node's core, with its loop lock.
class node_access {
public:
  explicit node_access(const node& handle) : core_{node_core::of(handle)}, lock_{handle} {}

  node_core* operator->() const noexcept { return &core_; }

private:
  node_core& core_;
  node_lock lock_;
};

}  // namespace troupe
