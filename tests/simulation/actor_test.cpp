// One node, stepped by hand.

#include <troupe/runtime/directory.hpp>
#include <troupe/runtime/testing/actor_kit.hpp>

#include <tests/support/checks.hpp>
#include <tests/support/counter.hpp>

namespace troupe::test {
namespace {

using namespace std::chrono_literals;
using testing::actor_kit;
using testing::probe;

/// Runs any code inside an actor: once when it starts, and again for each Get.
struct scripted {
  using interface = actor<takes<Get>>;
  using script = std::function<void(actor_context&)>;

  scripted(actor_context& context, const script& at_start, script at_get = nullptr)
      : self{context}, on_get{std::move(at_get)} {
    at_start(self);
  }

  interface::behavior_type make_behavior() {
    return {[this](const message<Get>&) { on_get(self); }};
  }

  actor_context& self;
  script on_get;
};

void nothing(actor_context& /*self*/) {}

BOOST_FIXTURE_TEST_SUITE(actor_test, actor_kit)

BOOST_AUTO_TEST_CASE(a_step_handles_one_message) {
  const counter_actor target = spawn<counter>(*this, number(10));
  settle();
  auto first = call_async(*this, target, number(1));
  auto second = call_async(*this, target, number(2));
  BOOST_TEST(!first.ready());
  BOOST_TEST(step());
  BOOST_TEST((first.ready() && !second.ready()));
  BOOST_TEST(second.get().body.value() == 13);
  CHECK_THROWS("has been taken", second.get());
}

BOOST_AUTO_TEST_CASE(a_rejection_leaves_the_actor_running_and_an_exception_ends_it) {
  const counter_actor target = spawn<counter>(*this);
  CHECK_THROWS("a negative number", add(*this, target, -1));
  BOOST_TEST(add(*this, target, 1) == 1);
  auto hanging = call_async(*this, target, message<Hang>{});
  CHECK_THROWS("counter on rank 0 failed: out of cheese", call(*this, target, text("out of cheese")));
  CHECK_THROWS("out of cheese", hanging.get());
  CHECK_THROWS("out of cheese", add(*this, target, 1));
  CHECK_THROWS("out of cheese", await_end(*this, target));
  CHECK_THROWS("starting counter on rank 0: a negative start", spawn<counter>(*this, number(-1)));
  CHECK_THROWS("handle is empty", add(*this, counter_actor{}, 1));
}

BOOST_AUTO_TEST_CASE(stopping_comes_after_earlier_calls) {
  const counter_actor target = spawn<counter>(*this);
  auto earlier = call_async(*this, target, number(1));
  stop(*this, target);
  BOOST_TEST(earlier.get().body.value() == 1);
  await_end(*this, target);
  CHECK_THROWS("has ended", add(*this, target, 1));
}

BOOST_AUTO_TEST_CASE(timers_follow_virtual_time_and_can_be_cancelled) {
  std::vector<int> fired;
  const auto owner = spawn<scripted>(*this, [&](actor_context& self) {
    self.after(1h, [&] { fired.push_back(1); });
    self.after(1h, [&] { fired.push_back(2); })();
    self.after(2h, [&] { fired.push_back(3); });
  });
  advance(1h - 1ns);
  BOOST_TEST(fired.empty());
  advance(1ns);
  stop(*this, owner);
  advance(2h);
  BOOST_TEST(fired == std::vector{1});
}

BOOST_AUTO_TEST_CASE(a_probe_stands_in_for_a_collaborator) {
  probe<counter_actor> collaborator{*this};
  std::int64_t heard = 0;
  spawn<scripted>(*this, [&](actor_context& self) {
    call_async(self, collaborator.handle(), number(4)).then(self, [&](const message<Number>& reply) {
      heard = reply.body.value();
    });
  });
  CHECK_THROWS("expected troupe.test.Get, and has troupe.test.Number", collaborator.expect<Get>());
  const auto taken = collaborator.expect<Number>();
  BOOST_TEST(taken.request.body.value() == 4);
  taken.reply(number(16));
  BOOST_TEST(collaborator.empty());
  BOOST_TEST(heard == 16);

  auto dropped = call_async(*this, collaborator.handle(), message<Hang>{});
  collaborator.expect<Hang>();
  CHECK_THROWS("dropped the call", dropped.get());
}

BOOST_AUTO_TEST_CASE(futures_time_out_and_can_be_cancelled) {
  const counter_actor target = spawn<counter>(*this);
  const time_point start = node().now();
  CHECK_THROWS("calling counter on rank 0 with troupe.test.Hang: no answer within 2 s",
               call_async(*this, target, message<Hang>{}).within(2s).get());
  BOOST_CHECK(node().now() - start == 2s);

  auto usual = call_async(*this, target, message<Hang>{});
  auto cancelled = call_async(*this, target, number(1));
  cancelled.cancel();
  BOOST_CHECK(cancelled.get_result().failure().code() == errc::cancelled);
  advance(node_options{}.timeout);
  BOOST_CHECK(usual.get_result().failure().code() == errc::timed_out);
}

BOOST_AUTO_TEST_CASE(when_all_keeps_the_order_and_fails_early) {
  probe<counter_actor> target{*this};
  const auto ask_twice = [&] {
    std::vector<future<message<Number>>> parts;
    parts.push_back(call_async(*this, target.handle(), number(0)));
    parts.push_back(call_async(*this, target.handle(), number(0)));
    return when_all(std::move(parts));
  };
  auto both = ask_twice();
  const auto first = target.expect<Number>();
  target.expect<Number>().reply(number(2));
  BOOST_TEST(!both.ready());
  first.reply(number(1));
  BOOST_TEST(both.get().front().body.value() == 1);

  both = ask_twice();
  target.expect<Number>().fail({errc::not_found, "the first is missing"});
  CHECK_THROWS("the first is missing", both.get());
  BOOST_TEST(when_all(std::vector<future<int>>{}).get().empty());
}

BOOST_AUTO_TEST_CASE(blocking_inside_an_actor_is_an_error) {
  const counter_actor target = spawn<counter>(*this);
  const auto blocker = spawn<scripted>(*this, nothing, [&](actor_context& self) { add(self, target, 1); });
  CHECK_THROWS("use the _async form", call(*this, blocker, message<Get>{}));
}

BOOST_AUTO_TEST_CASE(offloaded_work_may_block_while_actors_run) {
  const counter_actor target = spawn<counter>(*this);
  auto slow = node().offload([&] {
    node().sleep(1min);
    return add(*this, target, 10);
  });
  BOOST_TEST(add(*this, target, 1) == 1);
  BOOST_TEST(slow.get() == 11);
  CHECK_THROWS("no luck", node().offload([] { throw std::logic_error{"no luck"}; }).get());
}

BOOST_AUTO_TEST_CASE(a_sent_array_is_frozen) {
  const array values{std::vector<float>{1, 2}};
  const auto echoed = call(*this, spawn<counter>(*this), message<Echo>{{}, {values}});
  BOOST_TEST(echoed.arrays.at(0).values<float>().data() == values.values<float>().data());
  CHECK_THROWS("must be copied first", values.writable());
}

BOOST_AUTO_TEST_CASE(an_actor_that_floods_another_is_paused) {
  probe<counter_actor> slow{*this};
  int sent = 0;
  const auto flooder = spawn<scripted>(*this, nothing, [&](actor_context& self) {
    for (int i = 0; i < 512; ++i, ++sent) {
      send(self, slow.handle(), message<Hang>{});
    }
  });
  for (int i = 0; i < 10; ++i) {
    send(*this, flooder, message<Get>{});
  }
  settle();
  BOOST_TEST(sent == 1024);
  while (!slow.empty()) {
    slow.expect<Hang>().reply();
  }
  BOOST_TEST(sent == 5120);
}

BOOST_AUTO_TEST_CASE(a_seed_replays_an_actors_randomness) {
  const auto draws = [](std::uint64_t seed) {
    actor_kit kit{seed};
    std::vector<std::uint64_t> drawn;
    for (int i = 0; i < 2; ++i) {
      spawn<scripted>(kit, [&](actor_context& self) { drawn.push_back(self.random()()); });
    }
    return drawn;
  };
  BOOST_TEST(draws(1) == draws(1));
  BOOST_TEST(draws(1) != draws(2));
  BOOST_TEST(draws(1)[0] != draws(1)[1]);
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::test
