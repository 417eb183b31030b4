#pragma once

#include <troupe/runtime/disk.hpp>
#include <troupe/runtime/future.hpp>
#include <troupe/runtime/time.hpp>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace troupe {

class node_core;

/// How arrays travel between two nodes.
enum class lane_choice : std::uint8_t {
  automatic,  ///< The best lane that works.
  shm,        ///< Shared memory, or an error.
  tcp,        ///< A direct stream, as between hosts.
  caf,        ///< CAF's network layer.
};

/// Whom a node is linked to.
enum class topology : std::uint8_t {
  peers,  ///< The job's head, and every other member.
  star,   ///< Only the head. The node listens nowhere, and its groups' data goes through the head.
};

enum class log_level : std::uint8_t { debug, info, warning, error };

/// Those that docs/deploying.md lists override a flag and a TROUPE_* variable, if they are set.
struct node_options {
  std::optional<lane_choice> lane;

  /// How long a call may go unanswered, unless `future::within` says otherwise.
  duration timeout = std::chrono::minutes{30};

  /// Seeds the generators of this node's actors, together with the rank. The default is a random seed.
  std::optional<std::uint64_t> seed;

  troupe::topology topology = topology::peers;

  /// HOST:PORT, where port 0 lets the system pick. By default a member listens at the address by which it
  /// reached its job, and a job of one listens nowhere.
  std::string listen;

  /// The secret that the node shares with all that it has links to. The default is TROUPE_TOKEN, or else
  /// what `token_file` holds, or else the user's own, from their config folder.
  std::string token;
  std::string token_file;
  std::string tls;    ///< A folder with ca.crt, tls.crt and tls.key.
  std::string ports;  ///< FIRST-LAST, of which a member listens on one.
  std::optional<duration> connect_timeout;
  std::optional<log_level> log;

  /// These count only in the process that holds the job's membership.
  std::optional<duration> failure_timeout;
  std::string metrics;  ///< HOST:PORT
  std::string trace;    ///< A file.

  /// Links between hosts are not encrypted. Both ends must say so.
  bool plain_text = false;
};

/// A member that ended without leaving the job.
struct loss {
  int rank;
  std::string reason;
};

/// One member of a job, and the home of its actors. Any thread may use it. Destroying it stops its actors and
/// leaves the job.
class node {
public:
  /// Joins the job that the launcher (`troupe run`, srun, mpirun, torchrun or Kubernetes) describes in the
  /// environment, and returns when all its members are connected. Without a launcher this is a job of one.
  [[nodiscard]] static node join(const node_options& options = {});

  node(node&&) noexcept = default;
  node& operator=(node&&) = delete;
  ~node();

  [[nodiscard]] int rank() const;

  /// From 0 on each host: as the launcher says, or else by the lower ranks that have this host's name.
  [[nodiscard]] int local_rank() const;

  /// The number of ranks that the job started with.
  [[nodiscard]] int size() const;

  /// This node's rank and those that it is linked to, in rising order: without a star, all that are left.
  [[nodiscard]] std::vector<int> members() const;

  /// Where this node listens, as HOST:PORT. Empty if it does not.
  [[nodiscard]] const std::string& address() const;

  /// "shm", "tcp" or "caf", or "none" for this node's own rank.
  [[nodiscard]] std::string_view lane_to(int rank) const;

  /// Returns when every member that is still in the job has called it. It has no time limit.
  void barrier() {
    detail::block_on([&] { return barrier_async(); });
  }
  [[nodiscard]] future<void> barrier_async();

  /// The earliest loss that this function has not given yet. It has no time limit.
  loss next_loss() {
    return detail::block_on([&] { return next_loss_async(); });
  }
  [[nodiscard]] future<loss> next_loss_async();

  /// Declares that the job has made up for the loss of `rank`, so that the launcher does not count it as a
  /// failure.
  void recovered(int rank);

  /// Writes a line to standard error with the rank and the calling actor, unless `level` is below the node's.
  void log(log_level level, std::string_view text) const;

  [[nodiscard]] time_point now() const;

  /// Waits on the node's clock, which is virtual in a simulation.
  void sleep(duration delay);

  [[nodiscard]] troupe::disk& disk();

  /// Runs `work`, which may block or take long, on another thread. It should own what it uses: it runs to its
  /// end even if the future is dropped.
  template <class Work>
  [[nodiscard]] auto offload(Work work) {
    using value = std::invoke_result_t<Work>;
    const auto state = std::make_shared<detail::future_state<value>>(home());
    const auto outcome = std::make_shared<std::optional<result<value>>>();
    start_offload(
        [outcome, kept = std::make_shared<Work>(std::move(work))] {
          outcome->emplace(detail::attempt(*kept));
        },
        [outcome, state] {
          state->complete(*outcome ? std::move(**outcome) : error{errc::cancelled, "the node has crashed"});
        });
    return future<value>{state};
  }

private:
  friend class node_core;
  node(std::shared_ptr<node_core> core, bool owner) : core_{std::move(core)}, owner_{owner} {}

  [[nodiscard]] const std::shared_ptr<environment>& home() const;
  void start_offload(std::function<void()> work, std::function<void()> done);

  std::shared_ptr<node_core> core_;
  bool owner_;  // False for the handle that actors are given.
};

}  // namespace troupe
