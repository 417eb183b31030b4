// Senders that are held back by a receiver which waits for more.

#include <troupe/runtime/testing/boost_fixture.hpp>

#include <tests/support/captured_log.hpp>
#include <tests/support/checks.hpp>
#include <tests/support/counter.hpp>

namespace troupe::test {
namespace {

using namespace std::chrono_literals;
using testing::cluster;
using stage_actor = actor<takes<Get>>;

/// Answers its calls once it has a number of them.
struct last_stage {
  using interface = stage_actor;

  last_stage(actor_context& context, std::size_t count) : self{context}, wanted{count} {}

  interface::behavior_type make_behavior() {
    return {[this](const message<Get>&) {
      held.emplace_back(self);
      if (held.size() == wanted) {
        std::ranges::for_each(held, [](const deferred<>& call) { call.reply(); });
      }
      return later<>;
    }};
  }

  actor_context& self;
  std::size_t wanted;
  std::vector<deferred<>> held;
};

/// Passes each call on, with a kilobyte.
struct first_stage {
  using interface = stage_actor;

  explicit first_stage(actor_context& context) : self{context} {}

  interface::behavior_type make_behavior() {
    return {[this](const message<Get>&) {
      const message<Get> activations{{}, {array::zeros({element_type::uint8, {1024}})}};
      return reply_with(self, call_async(self, find<stage_actor>(self, "last"), activations));
    }};
  }

  actor_context& self;
};

/// Sends its peer two numbers, each one lower, for each above 0 that it gets.
struct doubler {
  using interface = actor<takes<Number>>;

  doubler(actor_context& context, int& count) : self{context}, leaves{count} {}

  interface::behavior_type make_behavior() {
    return {[this](const message<Number>& depth) {
      leaves += depth.body.value() == 0 ? 1 : 0;
      for (int i = 0; i < 2 && depth.body.value() > 0; ++i) {
        send(self, find<interface>(self, "doubler", 1 - self.node().rank()), number(depth.body.value() - 1));
      }
    }};
  }

  actor_context& self;
  int& leaves;
};

struct threaded_doubler : doubler {
  using doubler::doubler;
  static constexpr bool own_thread = true;
};

/// The outcome of a step of GPipe's schedule, with room for 4 micro-batches between its stages.
result<void> gpipe_step(cluster& job, std::size_t micro_batches) {
  result<void> outcome;
  job.run([&] {
    node home = node::join({.timeout = 2min, .backlog_bytes = 4096});
    if (home.rank() == 1) {
      give_name(home, spawn<first_stage>(home), "first");
    } else if (home.rank() == 2) {
      give_name(home, spawn<last_stage>(home, micro_batches), "last");
    } else {
      std::vector<future<void>> calls(micro_batches);
      std::ranges::generate(calls, [&] {
        return call_async(home, find<stage_actor>(home, "first"), message<Get>{}).within(1h);
      });
      outcome = when_all(std::move(calls)).get_result();
    }
    home.barrier();
  });
  return outcome;
}

BOOST_FIXTURE_TEST_SUITE(back_pressure_test, testing::boost_fixture)

BOOST_AUTO_TEST_CASE(a_schedule_that_needs_many_times_the_limit_finishes) {
  explore({.nodes = 3}, 10, [](cluster& job) {
    gpipe_step(job, 20 + (job.seed() * 10)).value();
    BOOST_TEST((job.elapsed() < 10s));
  });
}

BOOST_AUTO_TEST_CASE(a_receiver_that_never_answers_is_reported_as_a_deadlock) {
  const captured_log log;
  cluster job{{.nodes = 3}};
  job.at(20s, [&] { CHECK_CONTAINS(log.text(), "deadlock: actor 'last' has left 128 calls"); });
  const result<void> outcome = gpipe_step(job, 200);
  BOOST_TEST_REQUIRE(!outcome);
  CHECK_CONTAINS(log.text(), "backlog_bytes");
  BOOST_TEST((job.elapsed() < 3min));
}

BOOST_AUTO_TEST_CASE(two_actors_that_flood_each_other_both_go_on) {
  explore({.nodes = 2}, 10, [](cluster& job) {
    int leaves = 0;
    job.run([&] {
      node home = node::join({.backlog_calls = 16});
      const auto own =
          job.seed() % 2 == 0 ? spawn<doubler>(home, leaves) : spawn<threaded_doubler>(home, leaves);
      give_name(home, own, "doubler", name_scope::node);
      send(home, own, number(8));
      home.sleep(5s);
      home.barrier();
    });
    BOOST_TEST(leaves == 2 * 256);
  });
}

BOOST_AUTO_TEST_CASE(a_limit_of_nothing_is_refused) {
  cluster{{}}.run([] { CHECK_THROWS("must be above 0", node::join({.backlog_calls = 0})); });
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::test
