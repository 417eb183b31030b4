#include <troupe/runtime/node/job_view.hpp>
#include <troupe/runtime/watch/observer.hpp>
#include <troupe/runtime/watch/timeline.hpp>

namespace troupe {
namespace {

constexpr duration send_interval = std::chrono::milliseconds{250};

/// Two quartz clocks drift apart by less than one part in this many.
constexpr int drift = 10'000;

}  // namespace

void clock_estimate::take(time_point asked, time_point reading, time_point answered) {
  const duration doubt = (answered - asked) / 2;
  if (!taken_ || doubt <= doubt_ + ((answered - *taken_) / drift)) {
    offset_ = reading - (asked + doubt);
    doubt_ = doubt + duration{1};
    taken_ = answered;
  }
}

timeline::timeline(node& home) : home_{home} {
  environment_of(home_).recorder = this;
  on_sent({});
}

timeline::~timeline() {
  environment_of(home_).recorder = nullptr;
}

void timeline::add(std::string row, std::string name, time_point start, time_point end,
                   std::optional<std::int64_t> number) {
  if (part_.spans_size() >= max_spans) {
    full_since_ = full_since_.value_or(start);
    return;
  }
  proto::TimelinePart::Span& span = *part_.add_spans();
  span.set_row(std::move(row));
  span.set_name(std::move(name));
  span.set_start(start.time_since_epoch().count());
  span.set_length((end - start).count());
  if (number) {
    span.set_number(*number);
  }
}

void timeline::send() {
  sending_ = true;
  const observer_actor observer = observer_on(home_, job_view::of(home_).head());
  const auto go_on = [this, observer, asked = home_.now()](const message<proto::ClockReading>& reading) {
    clock_.take(asked, time_point{duration{reading.body.nanoseconds()}}, home_.now());
    message<proto::TimelinePart> part{std::exchange(part_, {})};
    *part.body.mutable_member() = job_view::of(home_).self();
    part.body.set_clock_offset(clock_.offset().count());
    if (const auto since = std::exchange(full_since_, std::nullopt)) {
      add("timeline", "too many spans; those of this time are left out", *since, home_.now());
    }
    return call_async(home_, observer, std::move(part), no_time_limit);
  };
  call_async(home_, observer, message<proto::ReadClock>{}, no_time_limit)
      .then(go_on)
      .on_ready(std::bind_front(&timeline::on_sent, this));
}

void timeline::on_sent(const result<void>& outcome) {
  sending_ = false;
  environment& here = environment_of(home_);
  here.recorder = outcome ? here.recorder : nullptr;
  if (here.recorder != nullptr) {
    timer_ = here.after(send_interval, [this] { send(); }, event_loop::timer_kind::backstop);
  }
}

void timeline::finish(duration limit) {
  environment& here = environment_of(home_);
  const auto is_free = [this] { return !sending_; };
  here.loop().cancel(timer_.value());
  if (std::exchange(here.recorder, nullptr) != nullptr && here.wait_at_most(limit, is_free)) {
    send();
    here.wait_at_most(limit, is_free);
  }
}

}  // namespace troupe
