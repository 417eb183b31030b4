#include <troupe/actors/training/loop/step_meter.hpp>

#include <fmt/format.h>

#include <algorithm>
#include <utility>

namespace troupe {

step_meter::stretch step_meter::pushed(std::int64_t samples, int slices, time_point now) {
  const std::lock_guard lock{mutex_};
  now_ = {now, now_.steps + 1, now_.samples + samples, now_.computing + (now - since_), now_.slices + slices};
  last_slices_ = slices;
  if (now - newer_.when >= window) {
    older_ = std::exchange(newer_, now_);
  }
  is_waiting_ = true;
  return {std::exchange(since_, now), now};
}

step_meter::stretch step_meter::resumed(const training_progress& progress, time_point now) {
  const std::lock_guard lock{mutex_};
  progress_ = progress;
  waiting_ += std::exchange(is_waiting_, false) ? now - since_ : duration{};
  return {std::exchange(since_, now), now};
}

std::optional<proto::Pace> step_meter::take_pace() {
  if (now_.when - reported_.when < pace_window || now_.steps - reported_.steps < pace_steps) {
    return std::nullopt;
  }
  const totals before = std::exchange(reported_, now_);
  if (now_.slices == before.slices) {
    return std::nullopt;
  }
  proto::Pace pace;
  pace.set_slice_nanoseconds((now_.computing - before.computing).count() / (now_.slices - before.slices));
  pace.set_step_nanoseconds((now_.when - before.when).count() / (now_.steps - before.steps));
  return pace;
}

void step_meter::describe(proto::NodeStatus& status, time_point now) const {
  const auto seconds = [](duration length) { return std::chrono::duration<double>{length}.count(); };
  const std::lock_guard lock{mutex_};
  const bool is_computing = !is_waiting_ && progress_.steps < progress_.total_steps;
  const duration under_way = is_computing ? std::max(now - since_, duration{}) : duration{};
  proto::NodeStatus::Training& loop = *status.mutable_training();
  loop.set_step(progress_.steps);
  loop.set_total_steps(progress_.total_steps);
  loop.set_samples(now_.samples);
  loop.set_slices(last_slices_);
  loop.set_compute_seconds(seconds(now_.computing));
  loop.set_wait_seconds(seconds(waiting_));
  const duration usual_step =
      (now_.when - older_.when) / std::max<std::int64_t>(now_.steps - older_.steps, 1);
  const bool is_stalled = now - now_.when > 2 * std::max(window, usual_step);
  loop.set_samples_per_second(is_stalled ? 0
                                         : static_cast<double>(now_.samples - older_.samples) /
                                               seconds(std::max(now - older_.when, duration{1})));
  loop.set_compute_seconds_per_step(seconds(
      std::max((now_.computing - older_.computing) / std::max<std::int64_t>(now_.steps - older_.steps, 1),
               under_way)));
  if (progress_.weight > 0) {
    loop.set_loss(progress_.loss_sum / progress_.weight);
  }

  proto::NodeStatus::Meeting& meeting = *status.add_meetings();
  meeting.set_key("step");
  meeting.set_reached(progress_.steps + (is_waiting_ ? 1 : 0));
  meeting.set_needed(meeting.reached() - lead_);
  meeting.set_activity(is_waiting_ ? fmt::format("step {}", progress_.steps) : "");
}

}  // namespace troupe
