#include <troupe/runtime/loop/future_state.hpp>
#include <troupe/runtime/testing/simulator/world.hpp>

#include <algorithm>
#include <ranges>

namespace troupe::testing {
namespace {

bool is_running(const process_state* process) {
  return process->freezes == 0 && !process->halted &&
         (process->parent == nullptr || process->parent->freezes == 0);
}

}  // namespace

void world::start_thread(process_state& owner, std::function<void()> work) {
  strand& added = strands_.emplace_back(owner);
  ++owner.threads;
  added.thread = std::thread{[this, &added, work = std::move(work)]() mutable {
    std::unique_lock lock{mutex_};
    added.turn.wait(lock, [&] { return running_ == &added; });
    lock.unlock();
    try {
      if (!added.owner.halted) {
        work();
      }
    } catch (const process_halted&) {  // NOLINT(bugprone-empty-catch): its job was to unwind the stack.
    }
    work = nullptr;
    lock.lock();
    added.finished = true;
    running_ = nullptr;
    controller_turn_.notify_one();
  }};
}

void world::hand_over(strand* next, strand* self) {
  const auto turn_of = [this](strand* thread) -> auto& {
    return thread != nullptr ? thread->turn : controller_turn_;
  };
  std::unique_lock lock{mutex_};
  running_ = next;
  turn_of(next).notify_one();
  turn_of(self).wait(lock, [&] { return running_ == self; });
}

void world::suspend_until(const std::function<bool()>& done) {
  strand* self = running_;
  self->awaited = &done;
  hand_over(nullptr, self);
}

void world::resume(strand& chosen) {
  hand_over(&chosen, nullptr);
  if (chosen.finished) {
    chosen.thread.join();
    --chosen.owner.threads;
    strands_.remove_if([](const strand& other) { return other.finished; });
  }
}

void world::list_choices() {
  choices_.clear();
  // A crash is over before anything else happens. The oldest thread goes last, since it destroys the node.
  for (strand& thread : std::views::reverse(strands_)) {
    if (thread.owner.halted) {
      choices_.assign(1, {&thread.owner, &thread, false});
      return;
    }
  }
  for (strand& thread : strands_) {
    if (is_running(&thread.owner) && (thread.awaited == nullptr || (*thread.awaited)())) {
      choices_.push_back({&thread.owner, &thread, false});
    }
  }
  for (process_state* process : processes_) {
    const event_loop& loop = process->home.loop();
    if (is_running(process) && loop.ready_tasks() > 0) {
      choices_.push_back({process, nullptr, false});
    }
    if (is_running(process) && loop.next_timer().value_or(time_point::max()) <= now_) {
      choices_.push_back({process, nullptr, true});
    }
  }
}

bool world::step() {
  if (!events_.empty() &&
      events_.begin()->first <= now_) {  // They take no time: they are the world's own doing.
    events_.extract(events_.begin()).mapped()();
    return true;
  }
  list_choices();
  if (choices_.empty()) {
    return false;
  }
  const auto [process, thread, timer] = choices_[random_below(choices_.size())];
  now_ += random_up_to(step_time_ / choices_.size());  // Processes work side by side.
  if (thread != nullptr) {
    resume(*thread);
    return true;
  }
  const detail::loop_guard guard{&process->home};
  event_loop& loop = process->home.loop();
  if (timer) {
    loop.fire_timer(now_);
  } else {
    loop.run_task(random_below(loop.ready_tasks()));
  }
  return true;
}

bool world::skip_ahead(time_point horizon) {
  time_point next = events_.empty() ? time_point::max() : events_.begin()->first;
  for (const process_state* process : processes_) {
    if (is_running(process)) {
      next = std::min(next, process->home.loop().next_timer().value_or(next));
    }
  }
  now_ = std::max(now_, std::min(next, horizon));
  return next <= horizon;
}

bool world::advance() {
  const auto expects_more = [](const process_state* process) {
    return is_running(process) && process->home.loop().has_ordinary_timer();
  };
  return step() || ((!events_.empty() || std::ranges::any_of(processes_, expects_more)) &&
                    skip_ahead(time_point::max()));
}

void world::wind_down() {
  while (!strands_.empty()) {
    resume(strands_.back());
  }
  events_.clear();
}

}  // namespace troupe::testing
