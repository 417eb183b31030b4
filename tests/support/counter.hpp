#pragma once

// The actor that most tests talk to.

#include <troupe/runtime/supervision.hpp>
#include <troupe/runtime/testing/cluster.hpp>

#include <tests/support/test.pb.h>

#include <stdexcept>
#include <string>
#include <vector>

namespace troupe::test {

inline message<Number> number(std::int64_t value) {
  message<Number> made;
  made.body.set_value(value);
  return made;
}

inline message<Text> text(const std::string& value) {
  message<Text> made;
  made.body.set_value(value);
  return made;
}

using counter_actor = actor<takes<Number, Number>,  // Adds, and gives the total. Refuses a negative number.
                            takes<Get, Number>,     // Gives its rank.
                            takes<Echo, Echo>,      // Gives the message back.
                            takes<Text>,            // Throws the text.
                            takes<Hang>>;           // Never answers.

struct counter {
  using interface = counter_actor;
  using arguments = Number;
  static constexpr const char* name = "counter";

  explicit counter(actor_context& context, const message<Number>& start = {})
      : self{context}, total{start.body.value()} {
    if (total < 0) {
      throw std::invalid_argument{"a negative start"};
    }
  }

  interface::behavior_type make_behavior() {
    return {[this](const message<Number>& added) -> answer<Number> {
              if (added.body.value() < 0) {
                return reject({errc::invalid_argument, "a negative number"});
              }
              return number(total += added.body.value());
            },
            [this](const message<Get>&) { return number(self.node().rank()); },
            [](const message<Echo>& echo) { return echo; },
            [](const message<Text>& cause) { throw std::runtime_error{cause.body.value()}; },
            [this](const message<Hang>&) {
              hanging.emplace_back(self);
              return later<>;
            }};
  }

  actor_context& self;
  std::int64_t total;
  std::vector<deferred<>> hanging;
};

inline std::int64_t add(node& home, const counter_actor& target, std::int64_t value) {
  return call(home, target, number(value)).body.value();
}

inline std::int64_t rank_of(node& home, const counter_actor& target) {
  return call(home, target, message<Get>{}).body.value();
}

/// Rank 0 runs `test`, and the others host counters until it is done.
inline void from_rank_0(testing::cluster& job, const std::function<void(node&)>& test) {
  job.run([&](node& home) {
    offer<counter>(home);
    if (home.rank() == 0) {
      test(home);
    }
    home.barrier();
  });
}

}  // namespace troupe::test
