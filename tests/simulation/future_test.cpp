// Chains of futures, and ways to join them.

#include <troupe/actors/collectives/group.hpp>
#include <troupe/actors/devices/device_manager.hpp>
#include <troupe/actors/parameters/parameter_client.hpp>
#include <troupe/runtime/actor_group.hpp>
#include <troupe/runtime/testing/actor_kit.hpp>

#include <tests/support/checks.hpp>
#include <tests/support/counter.hpp>
#include <tests/support/script_runner.hpp>

namespace troupe::test {
namespace {

using namespace std::chrono_literals;

template <class T>
future<T> value_after(node& home, duration delay, const T& value) {
  return home.sleep_async(delay).then([value] { return value; });
}

/// Each round returns the future of the next, and the last one sleeps.
future<void> loop_down(actor_context& self, const std::shared_ptr<int>& rounds) {
  const auto next = [&self, rounds] {
    return --*rounds == 0 ? self.node().sleep_async(1h) : loop_down(self, rounds);
  };
  return *rounds % 2 == 0 ? ready_future().then(self, next)
                          : ready_future().then(self, next, [](const error&) {});
}

BOOST_FIXTURE_TEST_SUITE(future_test, testing::actor_kit)

BOOST_AUTO_TEST_CASE(then_gives_a_future_and_flattens_one) {
  const counter_actor total = spawn<counter>(*this);
  std::string seen;
  in_an_actor(*this, [&](actor_context& self) {
    return call_async(self, total, number(2))
        .then(self, [&](const message<Number>& two) { return call_async(self, total, two); })
        .then(self,
              [](const message<Number>& four) { return std::make_unique<std::int64_t>(four.body.value()); })
        .then(self, [&](std::unique_ptr<std::int64_t> four) { seen = std::to_string(*four); });
  });
  BOOST_TEST(seen == "4");
}

BOOST_AUTO_TEST_CASE(an_error_or_an_exception_passes_down_the_chain_until_it_is_handled) {
  const counter_actor total = spawn<counter>(*this);
  std::vector<std::string> seen;
  const auto handle = [&](const error& failure) { seen.emplace_back(failure.what()); };
  CHECK_THROWS("the last", in_an_actor(*this, [&](actor_context& self) {
                 return call_async(self, total, number(-1))
                     .then(self, [](const message<Number>&) { BOOST_ERROR("it has run"); })
                     .then(
                         self, [] { BOOST_ERROR("it has run"); }, handle)
                     .then(self, [] { throw std::runtime_error{"thrown"}; })
                     .then(
                         self, [] { BOOST_ERROR("it has run"); }, handle)
                     .then(self, [] { throw std::runtime_error{"the last"}; });
               }));
  BOOST_TEST(seen == (std::vector<std::string>{"a negative number", "thrown"}));
}

BOOST_AUTO_TEST_CASE(an_error_at_the_end_of_a_dropped_chain_fails_the_actor) {
  const counter_actor total = spawn<counter>(*this);
  const auto careless = spawn<script_runner>(*this, [&](actor_context& self) {
    call_async(self, total, number(-1)).then(self, [](const message<Number>&) {}).then(self, [] {});
    return ready_future();
  });
  send(*this, careless, message<Get>{});
  CHECK_THROWS("a negative number", await_end(*this, careless));
}

BOOST_AUTO_TEST_CASE(a_chain_fails_if_its_actor_ends_first) {
  const promise<> never{*this};
  future<void> chain;
  const auto owner = spawn<script_runner>(*this, [&](actor_context& self) {
    chain = never.get_future().then(self, [] { BOOST_ERROR("it has run"); });
    return ready_future();
  });
  call(*this, owner, message<Get>{});
  stop(*this, owner);
  CHECK_THROWS("ended", chain.get());
}

BOOST_AUTO_TEST_CASE(a_time_limit_on_a_chain_replaces_that_of_its_call) {
  const counter_actor silent = spawn<counter>(*this);
  for (const duration limit : {duration{1s}, duration{2h}}) {
    const time_point start = node().now();
    const result<void> outcome =
        call_async(*this, silent, message<Hang>{}).then([] {}).within(limit).get_result();
    BOOST_TEST((outcome.failure().code() == errc::timed_out));
    BOOST_TEST((node().now() - start) / 1s == limit / 1s);
  }
}

BOOST_AUTO_TEST_CASE(a_chain_that_times_out_fails_whatever_its_handlers_would_say) {
  const counter_actor silent = spawn<counter>(*this);
  in_an_actor(*this, [&](actor_context& self) {
    const auto hang = [&] { return call_async(self, silent, message<Hang>{}); };
    const auto recover = [&](future<void> call) { return call.then(self, [] {}, [](const error&) {}); };
    std::vector<future<void>> checks;
    checks.reserve(21);
    for (int i = 0; i < 20; ++i) {
      checks.push_back(recover(hang()).within(1s).then_result([](const result<void>& outcome) {
        CHECK_THROWS("calling counter on rank 0 with troupe.test.Hang: no answer within 1 s",
                     outcome.value());
      }));
    }
    checks.push_back(recover(hang().within(1s)).within(1h));
    future<void> cancelled = ready_future().then(self, [] { BOOST_ERROR("it has run"); });
    cancelled.cancel();
    return when_all(std::move(checks));
  });
}

BOOST_AUTO_TEST_CASE(a_reply_arrives_though_its_actor_quits_in_making_it) {
  in_an_actor(*this, [](actor_context& self) {
    return self.node().sleep_async(1s).then(self, [&] { self.quit(); });
  });
  CHECK_THROWS("script_runner on rank 0 failed: early", in_an_actor(*this, [](actor_context& self) {
                 self.quit(error{errc::exception, "early"});
                 return self.node().sleep_async(1s);
               }));
}

BOOST_AUTO_TEST_CASE(a_loop_of_chains_may_have_any_length_and_keeps_its_time_limit) {
  for (const duration limit : {duration{2h}, duration{1min}}) {
    const auto rounds = std::make_shared<int>(200'000);
    future<void> all;
    in_an_actor(*this, [&](actor_context& self) {
      all = loop_down(self, rounds).within(limit);
      return ready_future();
    });
    BOOST_TEST(bool{all.get_result()} == (limit > 1h));
    BOOST_TEST(*rounds == 0);
  }
}

BOOST_AUTO_TEST_CASE(when_all_takes_mixed_types) {
  const auto [word, count] =
      when_all(value_after<std::string>(*this, 2s, "word"), node().sleep_async(3s), value_after(*this, 1s, 7))
          .get();
  BOOST_TEST(word == "word");
  BOOST_TEST(count == 7);
  BOOST_TEST(when_all(ready_future<int>(1), ready_future<int>(2)).then(std::plus<int>{}).get() == 3);

  const time_point start = node().now();
  CHECK_THROWS("at once",
               when_all(node().sleep_async(1h), ready_future<int>(error{errc::exception, "at once"})).get());
  BOOST_TEST((node().now() - start < 1s));
}

BOOST_AUTO_TEST_CASE(when_any_gives_the_first_outcome) {
  std::vector<future<int>> alike;
  for (const int seconds : {3, 1, 2}) {
    alike.push_back(value_after(*this, seconds * 1s, seconds * 10));
  }
  const first_of<int> first = when_any(std::move(alike)).get();
  BOOST_TEST(first.index == 1U);
  BOOST_TEST(first.value == 10);

  BOOST_TEST(when_any(value_after(*this, 2s, 5), node().sleep_async(1s)).get().index() == 1U);
  BOOST_TEST(std::get<0>(when_any(value_after(*this, 1s, 5), node().sleep_async(2s)).get()) == 5);
  CHECK_THROWS("a negative",
               when_any(node().sleep_async(1s), call_async(*this, spawn<counter>(*this), number(-1))).get());
  CHECK_THROWS("at least one", when_any(std::vector<future<int>>{}).get());
}

BOOST_AUTO_TEST_CASE(a_promise_keeps_its_first_outcome_and_fails_if_it_is_dropped) {
  const promise<int> kept{*this};
  kept.complete(1);
  kept.complete(2);
  BOOST_TEST(kept.get_future().get() == 1);
  future<int> orphan = promise<int>{*this}.get_future();
  CHECK_THROWS("its promise was dropped", orphan.get());
}

BOOST_AUTO_TEST_CASE(async_functions_report_through_their_futures) {
  std::vector<future<void>> failed;
  const auto keep = [&](auto pending) { failed.push_back(pending.then([](auto&&...) {})); };
  keep(call_async(*this, counter_actor{}, number(1)));
  keep(stop_async(*this, counter_actor{}));
  keep(await_end_async(*this, counter_actor{}));
  keep(give_name_async(*this, counter_actor{}, "nobody"));
  keep(spawn_on_async<counter>(*this, 9, number(0)));
  keep(spawn_group_async<counter>(*this, {0, 9}));
  keep(device_manager{*this}.open_async("no such / device"));
  keep(group::form_async(*this, {.ranks = {4}}));
  keep(parameter_client::connect_async(*this, {.trainer = 3, .trainers = 1}));

  group alone{*this};
  keep(alone.broadcast_async(array{std::vector<float>{1}}, 5));
  const group rest = alone.shrink();
  keep(alone.shrink_async());
  keep(alone.barrier_async());

  serve_parameters_async(*this);
  parameter_client client{*this};
  keep(client.finish_init_async());
  keep(client.push_async({{"w", std::vector<float>{1}}}));
  keep(client.save_async());

  for (std::size_t i = 0; i < failed.size(); ++i) {
    BOOST_TEST(!std::move(failed[i]).within(1min).get_result(), "future " << i);
  }
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::test
