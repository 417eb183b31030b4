#include <troupe/runtime/loop/event_loop.hpp>

#include <algorithm>

namespace troupe {

event_loop::timer event_loop::start_timer(time_point due, task work, timer_kind kind) {
  const timer key{due, ++timers_started_};
  timers_.emplace_hint(timers_.end(), key, timer_entry{std::move(work), kind});
  ordinary_timers_ += kind == timer_kind::ordinary ? 1 : 0;
  return key;
}

void event_loop::cancel(const timer& started) {
  // Extracted first, because destroying a task may cancel other timers.
  if (const auto entry = timers_.extract(started)) {
    ordinary_timers_ -= entry.mapped().kind == timer_kind::ordinary ? 1 : 0;
  }
}

void event_loop::remove_source(polled_source& source) {
  std::erase(sources_, &source);
}

std::optional<time_point> event_loop::next_timer() const {
  return timers_.empty() ? std::nullopt : std::optional{timers_.begin()->first.first};
}

void event_loop::run_task(std::size_t position) {
  const auto chosen = tasks_.begin() + static_cast<std::ptrdiff_t>(position);
  const task work = std::move(*chosen);
  tasks_.erase(chosen);
  work();
}

bool event_loop::fire_timer(time_point now) {
  if (timers_.empty() || timers_.begin()->first.first > now) {
    return false;
  }
  const task work = std::move(timers_.begin()->second.work);
  cancel(timer{timers_.begin()->first});
  work();
  return true;
}

bool event_loop::poll_sources() {
  bool busy = false;
  // NOLINTNEXTLINE(modernize-loop-convert): polling may add and remove sources.
  for (std::size_t i = 0; i < sources_.size(); ++i) {
    busy = sources_[i]->poll() || busy;
  }
  return busy;
}

bool event_loop::prepare_to_sleep() {
  return tasks_.empty() && std::ranges::all_of(sources_, &polled_source::prepare_to_sleep);
}

void event_loop::woke_up() {
  std::ranges::for_each(sources_, &polled_source::woke_up);
}

void event_loop::clear_timers() {
  while (!timers_.empty()) {
    cancel(timer{timers_.begin()->first});
  }
}

}  // namespace troupe
