#pragma once

#include <troupe/runtime/time.hpp>

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <utility>
#include <vector>

namespace troupe {

/// Something that gets work without telling the kernel, and so must be asked.
class polled_source {
public:
  virtual ~polled_source() = default;

  /// Handles what is there, and returns whether there was anything.
  virtual bool poll() = 0;

  /// Arranges for new work to wake the loop. Returns false if there is work already.
  virtual bool prepare_to_sleep() = 0;

  /// Undoes `prepare_to_sleep`.
  virtual void woke_up() = 0;
};

/// All that one node has to do: ready tasks, timers, and sources to poll. It has no thread and no clock; an
/// `environment` turns it.
class event_loop {
public:
  using task = std::function<void()>;
  using timer = std::pair<time_point, std::uint64_t>;

  /// A backstop is a heartbeat, or turns an endless wait into an error. A simulation that has nothing else
  /// left is stuck.
  enum class timer_kind : std::uint8_t { ordinary, backstop };

  void post(task work) { tasks_.push_back(std::move(work)); }

  timer start_timer(time_point due, task work, timer_kind kind = timer_kind::ordinary);

  /// Does nothing if the timer has fired.
  void cancel(const timer& started);

  void add_source(polled_source& source) { sources_.push_back(&source); }
  void remove_source(polled_source& source);

  [[nodiscard]] std::size_t ready_tasks() const noexcept { return tasks_.size(); }
  [[nodiscard]] std::optional<time_point> next_timer() const;
  [[nodiscard]] bool has_ordinary_timer() const noexcept { return ordinary_timers_ > 0; }

  /// Runs one ready task; 0 is the oldest. Tasks may run in any order.
  void run_task(std::size_t position = 0);

  /// Fires the earliest timer if it is due, and returns whether it was.
  bool fire_timer(time_point now);

  bool poll_sources();
  [[nodiscard]] bool prepare_to_sleep();
  void woke_up();

  /// Drops all timers without firing them.
  void clear_timers();

private:
  struct timer_entry {
    task work;
    timer_kind kind;
  };

  std::deque<task> tasks_;
  std::map<timer, timer_entry> timers_;
  std::uint64_t timers_started_ = 0;
  std::size_t ordinary_timers_ = 0;
  std::vector<polled_source*> sources_;
};

}  // namespace troupe
