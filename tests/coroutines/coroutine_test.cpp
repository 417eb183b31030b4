#include <troupe/runtime/coroutine.hpp>
#include <troupe/runtime/testing/actor_kit.hpp>

#include <tests/support/checks.hpp>
#include <tests/support/counter.hpp>
#include <tests/support/script_runner.hpp>

namespace troupe::test {
namespace {

using namespace std::chrono_literals;

struct averager {
  using interface = actor<takes<Number, Number>>;

  averager(actor_context& context, counter_actor given) : self{context}, total{std::move(given)} {}

  interface::behavior_type make_behavior() {
    return {[this](const message<Number>& next) { return reply_with(self, average(next)); }};
  }

  future<message<Number>> average(message<Number> next) {
    const message<Number> sum = co_await call_async(self, total, next);
    co_return number(sum.body.value() / ++count);
  }

  actor_context& self;
  counter_actor total;
  std::int64_t count = 0;
};

future<std::int64_t> count_down(node* home, int from) {
  std::int64_t sum = 0;
  for (; from > 0; --from) {
    sum += co_await (from % 2 == 0 ? home->offload([from] { return from; }) : ready_future<int>(from));
  }
  co_return sum;
}

future<void> check_awaiting(actor_context* self, counter_actor total) {
  BOOST_TEST(co_await count_down(&self->node(), 100) == 5050);
  const auto [sum, rank] =
      co_await when_all(call_async(*self, total, number(4)), call_async(*self, total, message<Get>{}));
  BOOST_TEST(sum.body.value() == 4);
  BOOST_TEST(rank.body.value() == 0);

  // What g++ 12 destroys twice.
  const message<Echo> echo =
      co_await call_async(*self, total, message<Echo>{{}, {array{std::vector<float>{1, 2}}}});
  BOOST_TEST(values_of<float>(echo.arrays.at(0)) == (std::vector<float>{1, 2}));

  try {
    co_await call_async(*self, total, number(-1));
    BOOST_ERROR("nothing was thrown");
  } catch (const error& failure) {
    BOOST_TEST((failure.code() == errc::invalid_argument));
  }
}

future<void> await_holding(future<void> pending, std::shared_ptr<int> held) {
  co_await pending;
  ++*held;
}

future<void> retry_for_ever(node* home, std::shared_ptr<int> tries) {
  for (;; ++*tries) {
    try {
      co_await home->sleep_async(1h).within(1s);
    } catch (const error& failure) {
      BOOST_TEST((failure.code() == errc::timed_out));
    }
  }
}

BOOST_FIXTURE_TEST_SUITE(coroutine_test, testing::actor_kit)

BOOST_AUTO_TEST_CASE(a_handler_answers_with_a_coroutines_value_or_its_exception) {
  const auto mean = spawn<averager>(*this, spawn<counter>(*this));
  BOOST_TEST(call(*this, mean, number(10)).body.value() == 10);
  CHECK_THROWS("a negative number", call(*this, mean, number(-1)));
  BOOST_TEST(call(*this, mean, number(20)).body.value() == 15);
}

BOOST_AUTO_TEST_CASE(any_future_can_be_awaited_and_its_error_caught) {
  const counter_actor total = spawn<counter>(*this);
  in_an_actor(*this, [&](actor_context& self) { return check_awaiting(&self, total); });
}

BOOST_AUTO_TEST_CASE(the_end_of_its_actor_destroys_a_coroutine_and_cancels_what_it_awaits) {
  const auto held = std::make_shared<int>(0);
  const promise<> late{*this};
  future<void> outer;
  const auto owner = spawn<script_runner>(*this, [&](actor_context&) {
    outer = await_holding(await_holding(late.get_future(), held), held);
    return ready_future();
  });
  call(*this, owner, message<Get>{});
  BOOST_TEST(held.use_count() == 3);
  stop(*this, owner);
  settle();
  BOOST_TEST(held.use_count() == 1);
  CHECK_THROWS("its actor has ended", outer.get());
  late.complete();
  settle();
  BOOST_TEST(*held == 0);
}

BOOST_AUTO_TEST_CASE(a_coroutine_whose_future_times_out_is_destroyed_where_it_waits) {
  const auto tries = std::make_shared<int>(0);
  CHECK_THROWS("no answer within 3.5 s", in_an_actor(*this, [&](actor_context& self) {
                 return retry_for_ever(&self.node(), tries).within(3500ms);
               }));
  advance(1min);
  BOOST_TEST(*tries == 3);
  BOOST_TEST(tries.use_count() == 1);
}

BOOST_AUTO_TEST_CASE(the_error_of_a_coroutine_that_nobody_awaits_fails_its_actor) {
  const auto careless = spawn<script_runner>(*this, [](actor_context& self) {
    await_holding(self.node().sleep_async(1h).within(1s), nullptr);
    return ready_future();
  });
  send(*this, careless, message<Get>{});
  CHECK_THROWS("no answer within 1 s", await_end(*this, careless));
}

BOOST_AUTO_TEST_CASE(a_coroutine_outside_an_actor_is_refused) {
  CHECK_THROWS("only inside an actor", count_down(&node(), 1));
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::test
