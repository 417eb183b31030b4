#include <troupe/assembly/start_node.hpp>
#include <troupe/messages/text/fail.hpp>
#include <troupe/runtime/node/job_view.hpp>
#include <troupe/runtime/node/launcher_calls.hpp>
#include <troupe/runtime/testing/cluster.hpp>
#include <troupe/runtime/testing/simulator/random_faults.hpp>
#include <troupe/runtime/testing/simulator/simulation.hpp>

#include <algorithm>

namespace troupe::testing {
namespace {

constexpr duration step_time = std::chrono::microseconds{10};

thread_local int program_rank = launcher;

/// A program's exception, and the trace when it was thrown.
struct program_failure {
  int rank;
  error cause;
  time_point when;
  std::string report;
};

}  // namespace

struct cluster::state {
  explicit state(const cluster_options& options)
      : sim{std::make_shared<simulation>(options.seed, step_time, options.max_events)},
        head_process{sim->start_process(launcher_rank)},
        head{start_node(head_process, {.address = "head:0",
                                       .secret = "simulated",
                                       .rank = launcher_rank,
                                       .size = options.nodes,
                                       .failure_timeout = options.failure_timeout})} {
    sim->network.shares_memory = options.shared_memory;
    sim->network.ranks_per_host = options.nodes_per_host;
    sim->name_cache = options.name_cache;
    head_process->disk().cache_names(options.name_cache);
  }

  ~state() {
    sim->shut_down();
    joined.clear();
    head.reset();
    sim->world.wind_down();
  }

  state(const state&) = delete;
  state& operator=(const state&) = delete;

  virtual_process& process(int rank) {
    if (rank < 0 || rank >= std::ssize(ranks)) {
      refuse("there is no rank {} in a cluster of {}", rank, ranks.size());
    }
    return *ranks[rank];
  }

  virtual_process& process_or_launcher(int rank) { return rank == launcher ? *head_process : process(rank); }

  /// Stands for a launcher that tells the processes which it starts where the head is by now.
  [[nodiscard]] job_settings current_job() const {
    job_settings job = job_view::of(*head).settings();
    std::int64_t term = 0;
    for (const std::shared_ptr<node>& member : joined) {
      if (const job_view& view = job_view::of(*member); view.log().term() > term) {
        term = view.log().term();
        job.address = view.settings().address;
      }
    }
    return job;
  }

  [[nodiscard]] time_point after(duration length) const {
    return sim->world.now() + std::min(length, time_point::max() - sim->world.now());
  }

  /// Heartbeats alone do not keep a simulation going, so a long silence needs an event beyond its time limit.
  void outlast_silence(duration length, const std::function<void()>& then = [] {}) const {
    const duration timeout = job_view::of(*head).settings().failure_timeout;
    if (timeout < forever / 2 && length > timeout / 2) {
      sim->world.at(after(2 * timeout), then);
    }
  }

  void crash(virtual_process& victim, const std::string& how) {
    if (!victim.halted()) {
      victim.tear_files();
      end(victim, how);
    }
  }

  void note(std::string event) const { sim->trace.add(sim->world.now(), std::move(event)); }

  std::shared_ptr<virtual_process> start(int rank) {
    std::shared_ptr<virtual_process> started = sim->start_process(rank);
    sim->world.start_thread(started->state(), [this, started] { run_program(started); });
    return started;
  }

  void run_program(const std::shared_ptr<virtual_process>& home) {
    job_settings job = current_job();
    job.rank = program_rank = home->rank();
    job.head = false;
    join_override() = [&](const node_options& options) {
      node started = start_node(home, job, options);
      joined.push_back(started.share());
      return started;
    };

    // An exception makes the node leave before it arrives here, and leaving would push its cause out of the
    // report.
    std::optional<std::pair<time_point, std::string>> thrown;
    const auto mark = [&] { thrown = thrown ? thrown : std::pair{sim->world.now(), sim->report()}; };
    home->on_unwinding = mark;
    const result<void> outcome = detail::attempt(program);
    home->on_unwinding = nullptr;
    if (!outcome && !home->halted()) {
      mark();
      failures.push_back({home->rank(), outcome.failure(), thrown->first, thrown->second});
    }
    end(*home, outcome ? "ended" : "failed");
  }

  void end(virtual_process& ended, const std::string& how) {
    if (!ended.halted()) {
      note(fmt::format("rank {} {}", ended.rank(), how));
      ended.halt();
      if (!head_process->halted()) {
        report_exit(*head, ended.rank(), ended.process().pid, "it " + how);
      }
    }
  }

  void throw_first_failure() const {
    if (!failures.empty()) {
      const program_failure& first = *std::ranges::min_element(failures, {}, &program_failure::when);
      throw failure{fmt::format("rank {} failed: {}{}", first.rank, first.cause.what(), first.report)};
    }
  }

  std::shared_ptr<simulation> sim;
  std::shared_ptr<virtual_process> head_process;
  std::optional<node> head;
  std::vector<std::shared_ptr<virtual_process>> ranks;
  std::vector<std::shared_ptr<node>> joined;
  std::function<void()> program;
  std::vector<program_failure> failures;
  int actions_pending = 0;
  bool spares_rank_0 = false;
};

cluster::cluster(const cluster_options& options) {
  if (options.nodes < 1) {
    refuse("a cluster needs at least one node, not {}", options.nodes);
  }
  if (options.nodes_per_host < 1) {
    refuse("a cluster's 'nodes_per_host' must be at least 1, not {}", options.nodes_per_host);
  }
  if (options.failure_timeout < std::chrono::milliseconds{1}) {
    refuse("a cluster's failure timeout must be at least 1 ms");
  }
  state_ = std::make_unique<state>(options);
  for (int rank = 0; rank < options.nodes; ++rank) {
    state_->ranks.push_back(state_->start(rank));
  }
  plan_faults(*this, state_->sim->world, options, state_->spares_rank_0);
}

cluster::~cluster() = default;

void cluster::run(std::function<void()> program) {
  if (state_->program) {
    fail(errc::invalid_state, "a cluster runs once");
  }
  state_->program = std::move(program);
  simulation& sim = *state_->sim;
  try {
    sim.run_until([&] { return !sim.world.has_threads() && state_->actions_pending == 0; });
  } catch (...) {
    sim.shut_down();  // Now, while the variables that the program refers to still exist.
    state_->throw_first_failure();
    throw;
  }
  state_->throw_first_failure();
}

void cluster::run(const std::function<void(node&)>& program) {
  run([program] {
    node home = node::join();
    program(home);
  });
}

void cluster::spare_rank_0() {
  state_->spares_rank_0 = true;
}

int cluster::rank_of_thread() {
  return program_rank;
}

bool cluster::is_unwinding() const {
  return state_->sim->world.is_on_halted_thread();
}

void cluster::at(duration when, std::function<void()> action) {
  ++state_->actions_pending;
  state_->sim->world.at(time_point{when}, [this, action = std::move(action)] {
    --state_->actions_pending;
    action();
  });
}

void cluster::crash(int rank) {
  virtual_process& victim = state_->process_or_launcher(rank);
  if (victim.halted()) {
    return;
  }
  state_->crash(victim, "crashed");
  if (state_->sim->world.is_on_thread_of(victim.state()) && environment::held() == nullptr) {
    throw process_halted{};
  }
}

void cluster::restart(int rank) {
  at(elapsed(), [this, rank = state_->process(rank).rank()] {
    crash(rank);
    state_->note(fmt::format("rank {} starts again", rank));
    state_->ranks[rank] = state_->start(rank);
  });
  crash(rank);
}

void cluster::terminate(int rank) {
  virtual_process& victim = state_->process(rank);
  if (!victim.halted()) {
    state_->note(fmt::format("rank {} is told to end", rank));
    victim.request_termination([this, &victim] { state_->crash(victim, "was terminated"); });
  }
}

void cluster::freeze(int rank, duration length) {
  process_state& victim = state_->process_or_launcher(rank).state();
  state_->note(fmt::format("rank {} freezes", rank));
  ++victim.freezes;
  state_->outlast_silence(length, [this, length, &frozen = state_->process_or_launcher(rank)] {
    if (length == forever) {
      state_->crash(frozen, "was killed");
    }
  });
  if (length != forever) {
    state_->sim->world.at(state_->after(length), [&victim] { --victim.freezes; });
  }
  if (state_->sim->world.is_on_thread_of(victim) && environment::held() == nullptr) {
    victim.home.wait_until([] { return true; });
  }
}

void cluster::break_link(int first, int second) {
  state_->sim->network.reset(state_->process_or_launcher(first).rank(),
                             state_->process_or_launcher(second).rank());
  state_->note(fmt::format("the link between ranks {} and {} breaks", first, second));
}

void cluster::partition(const std::vector<int>& ranks, duration length) {
  for (const int inside : ranks) {
    for (int outside = launcher_rank; outside < std::ssize(state_->ranks); ++outside) {
      if (std::ranges::count(ranks, outside) == 0) {
        state_->sim->network.stall(state_->process_or_launcher(inside).rank(), outside,
                                   state_->after(length));
      }
    }
  }
  state_->outlast_silence(length);
  state_->note(fmt::format("ranks [{}] are cut off", fmt::join(ranks, ", ")));
}

void cluster::delay(int first, int second, duration extra, duration length) {
  state_->sim->network.delay(state_->process(first).rank(), state_->process(second).rank(), extra,
                             state_->after(length));
  state_->outlast_silence(std::min(extra, length));
  state_->note(fmt::format("the link between ranks {} and {} slows down", first, second));
}

void cluster::fail_writes(int rank, int count) {
  state_->process_or_launcher(rank).disk().fail_writes(count);
}

void cluster::stall_disk(int rank, duration length) {
  time_point& end = state_->sim->disk_outages[state_->process_or_launcher(rank).rank()];
  end = std::max(end, state_->after(length));
  state_->note(fmt::format("rank {} loses the disk", rank));
}

disk& cluster::disk() {
  return state_->sim->disk;
}

std::uint64_t cluster::seed() const {
  return state_->sim->seed;
}

duration cluster::elapsed() const {
  return state_->sim->world.now().time_since_epoch();
}

std::uint64_t cluster::trace_hash() const {
  return state_->sim->trace.hash();
}

std::string cluster::report() const {
  return state_->sim->report();
}

void explore(cluster_options options, int seeds, const std::function<void(cluster&)>& test) {
  const std::optional<std::uint64_t> only = seed_from_environment();
  const std::uint64_t first = only.value_or(options.seed.value_or(1));
  for (int tried = 0; tried < (only ? 1 : seeds); ++tried) {
    options.seed = first + tried;
    cluster simulated{options};
    try {
      test(simulated);
    } catch (const failure&) {
      throw;
    } catch (const std::exception& thrown) {
      throw failure{thrown.what() + simulated.report()};
    }
  }
}

}  // namespace troupe::testing
