#pragma once

// A whole job in one process. docs/testing.md is the guide.

#include <troupe/runtime/node.hpp>
#include <troupe/runtime/testing/failure.hpp>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace troupe::testing {

inline constexpr duration forever = duration::max();
/// In place of a rank: the process that is the job's first head, and so writes a training run's manifests. It
/// cannot be restarted or terminated.
inline constexpr int launcher = -1;

/// How many faults of each kind strike. The seed picks their victims, times and lengths.
struct random_faults {
  int delays = 0;
  int partitions = 0;
  int freezes = 0;
  int broken_links = 0;
  int crashes = 0;
  int restarts = 0;  ///< Crashes after which the node starts again.
  int terminations = 0;
  int failed_writes = 0;

  /// They strike between these two virtual times.
  duration from{};
  duration until = std::chrono::milliseconds{50};

  /// The longest that a delay, a partition, a freeze or the pause before a restart lasts.
  duration longest = std::chrono::seconds{1};
};

struct cluster_options {
  int nodes = 1;

  /// The default is TROUPE_SEED, or else 1.
  std::optional<std::uint64_t> seed;

  random_faults faults;

  /// A node that is frozen or cut off for this long is dropped. It may be `forever`.
  duration failure_timeout = std::chrono::seconds{10};
  /// A run that takes more tasks and events than this fails.
  std::int64_t max_events = 100'000'000;

  /// The nodes use each other's arrays in place, as over the shm lane. Then a frozen node's stores come late,
  /// and a node that ends frees memory which others have mapped.
  bool shared_memory = false;

  /// As on NFS, what a process learns of the names on the disk may be this old.
  duration name_cache{};

  /// Consecutive ranks share a host. With more than one, `shared_memory` holds only within a host.
  int nodes_per_host = 1;
};

/// Nodes that run the production actors over a virtual clock, network and disk. The seed decides every order,
/// so a run can be replayed. As under `troupe run`, membership lives apart from the ranks.
class cluster {
public:
  explicit cluster(const cluster_options& options);
  ~cluster();

  cluster(const cluster&) = delete;
  cluster& operator=(const cluster&) = delete;

  /// Runs `program` once for each rank, where `node::join()` joins this cluster, and returns when all have
  /// ended or crashed. Throws `failure` if one of them throws, or at a deadlock. Call it once.
  ///
  /// Each has a thread, and only one thread runs at a time, so they may share the test's variables.
  void run(std::function<void()> program);

  /// The same, with the joining done.
  void run(const std::function<void(node&)>& program);

  /// For a program in which rank 0 alone checks the outcome: random faults that would end it end another.
  void spare_rank_0();

  /// For a program: its rank, also before it has joined.
  [[nodiscard]] static int rank_of_thread();

  /// Whether the calling thread is one of a node that has crashed or ended.
  [[nodiscard]] bool is_unwinding() const;

  /// Calls `action`, which must not block, at a virtual time counted from the start.
  void at(duration when, std::function<void()> action);

  // The faults. Call them before `run`, from `at`, or from a program or an actor.

  /// Ends a node without a word, and tears the files that it has not synced. Its threads unwind with an
  /// exception that is not a std::exception, which a `catch (...)` must pass on.
  void crash(int rank);

  /// Crashes the node if it still runs, and starts its program again.
  void restart(int rank);

  /// Like SIGTERM: a node that is part of a training run leaves it first, and then it ends as in a crash.
  void terminate(int rank);
  /// Nothing runs on the node, and its connections stay open. If that is for ever, it is killed some time
  /// after it has been dropped.
  void freeze(int rank, duration length = forever);

  /// Resets the connection between two nodes.
  void break_link(int first, int second);

  /// Nothing passes between these ranks and the rest, the `launcher` included. It arrives afterwards.
  void partition(const std::vector<int>& ranks, duration length = forever);

  /// What two nodes send each other takes `extra` longer.
  void delay(int first, int second, duration extra, duration length = forever);

  /// The node's next writes store only a part, and throw.
  void fail_writes(int rank, int count = 1);

  /// The node's accesses to the disk wait until that time has passed.
  void stall_disk(int rank, duration length);

  /// The files that all nodes share.
  [[nodiscard]] troupe::disk& disk();

  [[nodiscard]] std::uint64_t seed() const;
  [[nodiscard]] duration elapsed() const;

  /// Covers every message and fault so far, with its time and payload.
  [[nodiscard]] std::uint64_t trace_hash() const;

  /// The last messages, and how to replay the run.
  [[nodiscard]] std::string report() const;

private:
  struct state;
  std::unique_ptr<state> state_;
};

/// Calls `test` with a new cluster for each of `seeds` seeds, counted from `options.seed` or 1. If
/// TROUPE_SEED is set it tries that one only. The first exception ends the search, and comes out as a
/// `failure` that names the seed.
void explore(cluster_options options, int seeds, const std::function<void(cluster&)>& test);

}  // namespace troupe::testing
