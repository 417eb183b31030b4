#pragma once

#include <troupe/runtime/loop/environment.hpp>
#include <troupe/runtime/loop/future_state.hpp>

#include <caf/detail/simple_actor_clock.hpp>

namespace troupe {

/// CAF's schedule of timeouts and delayed messages, fired by one of the loop's timers. Any thread may use it.
class loop_clock final : public caf::detail::simple_actor_clock {
public:
  explicit loop_clock(environment& loop) : loop_{loop} {}

  [[nodiscard]] time_point now() const noexcept override { return loop_.now(); }

  void set_ordinary_timeout(time_point due, caf::abstract_actor* self, caf::atom_value type,
                            std::uint64_t id) override {
    change([&] { simple_actor_clock::set_ordinary_timeout(due, self, type, id); });
  }

  void set_multi_timeout(time_point due, caf::abstract_actor* self, caf::atom_value type,
                         std::uint64_t id) override {
    change([&] { simple_actor_clock::set_multi_timeout(due, self, type, id); });
  }

  void set_request_timeout(time_point due, caf::abstract_actor* self, caf::message_id id) override {
    change([&] { simple_actor_clock::set_request_timeout(due, self, id); });
  }

  void schedule_message(time_point due, caf::strong_actor_ptr receiver,
                        caf::mailbox_element_ptr content) override {
    change([&] { simple_actor_clock::schedule_message(due, std::move(receiver), std::move(content)); });
  }

  void schedule_message(time_point due, caf::group target, caf::strong_actor_ptr sender,
                        caf::message content) override {
    change([&] {
      simple_actor_clock::schedule_message(due, std::move(target), std::move(sender), std::move(content));
    });
  }

  void cancel_ordinary_timeout(caf::abstract_actor* self, caf::atom_value type) override {
    change([&] { simple_actor_clock::cancel_ordinary_timeout(self, type); });
  }

  void cancel_request_timeout(caf::abstract_actor* self, caf::message_id id) override {
    change([&] { simple_actor_clock::cancel_request_timeout(self, id); });
  }

  void cancel_timeouts(caf::abstract_actor* self) override {
    change([&] { simple_actor_clock::cancel_timeouts(self); });
  }

  void cancel_all() override {
    // What the schedule holds may be the last handle of an actor, whose end then changes the schedule.
    change([&] {
      actor_lookup_.clear();
      std::exchange(schedule_, {});
    });
  }

private:
  template <class Work>
  void change(const Work& work) {
    const detail::loop_guard guard{&loop_};
    work();
    set_timer();
  }

  void set_timer() {
    if (timer_) {
      loop_.loop().cancel(*std::exchange(timer_, std::nullopt));
    }
    if (!schedule_.empty()) {
      timer_ = loop_.loop().start_timer(schedule_.begin()->first,
                                        [this] { change([this] { trigger_expired_timeouts(); }); });
    }
  }

  environment& loop_;
  std::optional<event_loop::timer> timer_;
};

}  // namespace troupe
