#pragma once

// Running a test's own code inside an actor.

#include <troupe/runtime/actor.hpp>

#include <tests/support/test.pb.h>

#include <functional>

namespace troupe::test {

/// Runs its script when it is called, and answers with the script's outcome.
struct script_runner {
  using interface = actor<takes<Get>>;
  using script = std::function<future<void>(actor_context&)>;
  static constexpr const char* name = "script_runner";

  script_runner(actor_context& context, script given) : self{context}, play{std::move(given)} {}

  interface::behavior_type make_behavior() {
    return {[this](const message<Get>&) { return reply_with(self, play(self)); }};
  }

  actor_context& self;
  script play;
};

inline void in_an_actor(node& home, script_runner::script play) {
  call(home, spawn<script_runner>(home, std::move(play)), message<Get>{});
}

}  // namespace troupe::test
