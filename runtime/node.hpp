#pragma once

#include <troupe/messages/array.hpp>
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

namespace caf {
class actor_system;
}

namespace troupe {

class node_core;

/// How arrays travel between two nodes.
enum class lane_choice : std::uint8_t {
  automatic,  ///< The best lane that works.
  shm,        ///< Shared memory, or an error.
  tcp,        ///< The link's own connection, as between hosts.
  caf = tcp,  ///< CAF's network layer on that connection, which is the same lane.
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
  std::string nccl;  ///< "auto", "on" or "off".
  std::optional<int> lane_threads;

  /// A sender that has this many calls, or bytes, unanswered on one handle is slowed down. Where the receiver
  /// turns out to wait for more, the limits double, up to 32 times these.
  std::size_t backlog_calls = 1024;
  std::size_t backlog_bytes = std::size_t{64} << 20U;
};

/// When offloaded work starts.
enum class offload_start : std::uint8_t {
  in_turn,  ///< When one of 32 threads is free.
  at_once,  ///< On a further thread, if need be. For work of which there is little, and that others wait for.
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

  /// Leaves the job now, as the destructor would.
  void leave();
  [[nodiscard]] bool has_left() const;

  /// Leaving waits until `done` is ready.
  void stay_until(future<void> done);

  /// A handle for objects that may outlive this one. Once the node has left, using it is an error.
  [[nodiscard]] std::shared_ptr<node> share();

  [[nodiscard]] const node_options& options() const;

  /// Random, and new at each start of a process.
  [[nodiscard]] std::uint64_t id() const;

  [[nodiscard]] int rank() const;

  /// From 0 on each host: as the launcher says, or else by the lower ranks that have this host's name.
  [[nodiscard]] int local_rank() const;

  /// The number of ranks that the job started with.
  [[nodiscard]] int size() const;

  /// This node's rank and those that it is linked to, in rising order: without a star, all that are left.
  [[nodiscard]] std::vector<int> members() const;

  /// Where this node listens, as HOST:PORT. Empty if it does not.
  [[nodiscard]] const std::string& address() const;

  /// "shm" or "tcp", or "none" for this node's own rank.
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

  /// Writes a line to standard error with the rank and its `source`, unless `level` is below the node's. The
  /// default source is the calling actor.
  void log(log_level level, std::string_view text, std::string_view source = {}) const;

  [[nodiscard]] time_point now() const;

  /// Waits on the node's clock, which is virtual in a simulation.
  void sleep(duration delay) {
    detail::block_on([&] { return sleep_async(delay); });
  }
  [[nodiscard]] future<void> sleep_async(duration delay);

  /// Unpredictable, except in a simulation.
  [[nodiscard]] std::uint64_t random_number();

  [[nodiscard]] troupe::disk& disk();

  /// Zeros that Troupe's clients and groups lend to peers on this host, which saves a copy. Each such array
  /// takes a file descriptor.
  [[nodiscard]] array allocate(array_spec spec);

  /// For plain CAF actors, which then run on this node's loop and clock, and end when it leaves.
  [[nodiscard]] caf::actor_system& actor_system();

  /// Runs `work`, which may block or take long, on another thread. It should own what it uses: it runs to its
  /// end even if the future is dropped.
  template <class Work>
  [[nodiscard]] auto offload(Work work, offload_start when = offload_start::in_turn) {
    using value = std::invoke_result_t<Work>;
    return future_from([&] {
      const promise<value> done{*this};
      const auto outcome = std::make_shared<std::optional<result<value>>>();
      start_offload(
          [outcome, kept = std::make_shared<Work>(std::move(work))] {
            outcome->emplace(detail::attempt(*kept));
          },
          [outcome, done] {
            done.complete(*outcome ? std::move(**outcome) : error{errc::cancelled, "the node has crashed"});
          },
          when);
      return done.get_future();
    });
  }

private:
  friend class node_core;
  node(std::shared_ptr<node_core> core, bool owner) : core_{std::move(core)}, owner_{owner} {}

  void start_offload(std::function<void()> work, std::function<void()> done, offload_start when);

  std::shared_ptr<node_core> core_;
  bool owner_;  // False for the handle that actors are given.
};

/// Holds a node's loop lock, so that none of its actors runs, but for those with threads of their own. It is
/// for state that a thread shares with the functions given to `future::on_ready`. Locks nest, and blocking
/// calls fail under one.
class node_lock {
public:
  explicit node_lock(const node& home) : guard_{detail::loop_of(home).get()} {}

private:
  detail::loop_guard guard_;
};

namespace detail {

[[nodiscard]] std::shared_ptr<void>& local_value(node& home, const void* variable);

}  // namespace detail

/// A static variable with a value for each node, as `thread_local` has one for each thread. The nodes of a
/// simulation share a process, and so would share an ordinary one.
template <class T>
class node_local {
public:
  /// The value is made at its first use, and destroyed when the node leaves. Use it under a `node_lock`, or
  /// inside an actor.
  [[nodiscard]] T& on(node& home) const {
    const node_lock lock{home};
    std::shared_ptr<void>& value = detail::local_value(home, this);
    if (!value) {
      value = std::make_shared<T>();
    }
    return *static_cast<T*>(value.get());
  }
};

}  // namespace troupe
