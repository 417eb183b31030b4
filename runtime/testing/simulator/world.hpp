#pragma once

#include <troupe/runtime/loop/environment.hpp>

#include <condition_variable>
#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <mutex>
#include <random>
#include <thread>
#include <vector>

namespace troupe::testing {

/// What a halted process's threads unwind with. It is no std::exception, so that their handlers let it pass.
struct process_halted {};

/// One simulated process, as the world schedules it.
struct process_state {
  environment& home;
  int freezes = 0;      ///< While above 0, nothing of it runs.
  bool halted = false;  ///< Nothing of it runs again, but for the unwinding of its threads.
  int threads = 0;
  const process_state* parent = nullptr;  ///< For a second node of a process, which freezes with the first.
};

/// The clock, the randomness and the scheduler of a simulation.
///
/// Only one thread runs at a time: the *controller*, which calls `step`, or a process's thread that `step`
/// has resumed and that will hand control back when it waits or ends. All choices come from the seed.
class world {
public:
  /// Each step takes a random time up to `step_time`.
  world(std::uint64_t seed, duration step_time) : random_{seed}, step_time_{step_time} {}

  [[nodiscard]] time_point now() const noexcept { return now_; }

  /// The standard's distributions differ between libraries, and a seed should mean the same everywhere.
  [[nodiscard]] std::uint64_t random_number() { return random_(); }
  [[nodiscard]] std::size_t random_below(std::size_t bound) { return random_() % bound; }
  [[nodiscard]] duration random_up_to(duration most) { return duration{random_below(most.count() + 1)}; }

  /// Events that are due together happen in the order of these calls.
  void at(time_point due, std::function<void()> event) { events_.emplace(due, std::move(event)); }

  void add(process_state& process) { processes_.push_back(&process); }
  void remove(process_state& process) { std::erase(processes_, &process); }

  /// `work` may throw nothing but `process_halted`.
  void start_thread(process_state& owner, std::function<void()> work);
  [[nodiscard]] bool has_threads() const noexcept { return !strands_.empty(); }

  /// Whether the caller is a thread from `start_thread`.
  [[nodiscard]] bool on_thread() const noexcept { return running_ != nullptr; }
  [[nodiscard]] bool is_on_thread_of(const process_state& process) const noexcept {
    return on_thread() && &running_->owner == &process;
  }

  [[nodiscard]] bool is_on_halted_thread() const noexcept { return on_thread() && running_->owner.halted; }

  /// For such a thread: lets the world go on until `done()`, or until its process is halted.
  void suspend_until(const std::function<bool()>& done);

  /// Does one thing that is ready, and returns whether there was any.
  bool step();

  /// Moves the clock to the next event or timer, if that is no later than `horizon`.
  bool skip_ahead(time_point horizon);

  /// Steps, skipping ahead if need be. Returns false if nothing but backstops is left.
  bool advance();

  /// Drops all events, and unwinds the threads of halted processes.
  void wind_down();

private:
  struct strand {
    explicit strand(process_state& process) : owner{process} {}

    process_state& owner;
    const std::function<bool()>* awaited = nullptr;
    bool finished = false;
    std::condition_variable turn;
    std::thread thread;
  };

  struct choice {
    process_state* process;  // Null for an event.
    strand* thread;          // If null, the process's loop.
    bool timer;
  };

  void list_choices();
  void resume(strand& chosen);
  void hand_over(strand* next, strand* self);

  std::mt19937_64 random_;
  duration step_time_;
  time_point now_;
  std::multimap<time_point, std::function<void()>> events_;
  std::vector<process_state*> processes_;
  std::list<strand> strands_;
  std::vector<choice> choices_;

  std::mutex mutex_;
  std::condition_variable controller_turn_;
  strand* running_ = nullptr;  // Null while the controller runs.
};

}  // namespace troupe::testing
