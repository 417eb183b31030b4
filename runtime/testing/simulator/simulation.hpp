#pragma once

// What the two test kits share: a world with its network, files and trace, and the processes in it.

#include <troupe/runtime/testing/failure.hpp>
#include <troupe/runtime/testing/simulator/trace.hpp>
#include <troupe/runtime/testing/simulator/virtual_disk.hpp>
#include <troupe/runtime/testing/simulator/virtual_network.hpp>

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace troupe::testing {

class virtual_process;

class simulation final : public std::enable_shared_from_this<simulation> {
public:
  /// Without a seed it takes TROUPE_SEED, or else 1.
  simulation(std::optional<std::uint64_t> chosen_seed, duration step_time, std::int64_t max_events);

  [[nodiscard]] std::shared_ptr<virtual_process> start_process(
      int rank, std::optional<std::int64_t> pid = std::nullopt);

  /// For the controller. Throws `failure` at a deadlock, or after the most steps allowed.
  void run_until(const std::function<bool()>& done);

  /// Throws `failure` after the most steps allowed.
  void count_step();

  /// The seed, and the last messages.
  [[nodiscard]] std::string report() const;

  /// Halts every process, and unwinds their threads.
  void shut_down();

  const std::uint64_t seed;
  testing::world world;
  virtual_network network{world};
  file_store files{world};
  virtual_disk disk{files};  ///< The test's own, which takes no time and has no faults.
  testing::trace trace;
  std::map<int, time_point> disk_outages;  ///< By rank: when each ends.
  duration name_cache{};                   ///< For processes that start from now on.

private:
  [[nodiscard]] std::string who_waits() const;

  std::int64_t events_left_;
  std::vector<std::shared_ptr<virtual_process>> processes_;
};

/// The environment of one simulated node.
class virtual_process final : public environment {
public:
  virtual_process(std::shared_ptr<simulation> home, int rank, std::int64_t pid);

  [[nodiscard]] int rank() const noexcept { return rank_; }
  [[nodiscard]] process_state& state() noexcept { return state_; }

  /// Closes its streams, and has its threads unwind. A process that has ended is halted too.
  void halt();

  /// Cuts short the files that it has not synced, and ends its locks.
  void tear_files();

  /// Like SIGTERM. It calls `end` once nothing defers that.
  void request_termination(std::function<void()> end);

  /// Called when one of its threads waits while an exception unwinds it.
  std::function<void()> on_unwinding;

  [[nodiscard]] time_point now() const override { return home_->world.now(); }
  [[nodiscard]] process_info process() const override {
    return {.pid = pid_, .host = home_->network.host_name(rank_), .simulated = true};
  }
  [[nodiscard]] virtual_disk& disk() override { return disk_; }
  [[nodiscard]] std::shared_ptr<environment> make_sibling() override;
  [[nodiscard]] bool halted() const override { return state_.halted; }
  void start() override {}
  void stop() override;
  void random_bytes(std::span<std::byte> target) override;
  [[nodiscard]] std::unique_ptr<listener> listen(const std::string& address,
                                                 listener::accept_function accept) override;
  [[nodiscard]] std::unique_ptr<stream> connect(const std::string& address) override;
  void offload(std::function<void()> work, std::function<void()> done) override;
  [[nodiscard]] std::shared_ptr<void> every(duration interval, std::function<void()> work) override;
  [[nodiscard]] std::shared_ptr<void> defer_termination(std::function<void()> on_request) override;
  void wait_until(const std::function<bool()>& done) override;
  void lock_loop() override {}  // Only one thread of the whole world runs at a time.
  void unlock_loop() override {}

private:
  void use_disk();
  void tick(duration interval, const std::weak_ptr<std::function<void()>>& work);
  void terminate_if_free();

  std::shared_ptr<simulation> home_;
  int rank_;
  std::int64_t pid_;
  process_state state_{*this};
  virtual_disk disk_;
  std::vector<std::shared_ptr<virtual_process>> siblings_;
  int offloaded_ = 0;
  std::list<std::function<void()>> deferrals_;
  std::function<void()> terminate_;
};

/// The value of TROUPE_SEED. Throws if it is set to anything but a number.
[[nodiscard]] std::optional<std::uint64_t> seed_from_environment();

}  // namespace troupe::testing
