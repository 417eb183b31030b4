// Actors that start slowly, have threads, come in groups, or pass handles around.

#include <troupe/actors/collectives/group.hpp>
#include <troupe/runtime/actor_group.hpp>
#include <troupe/runtime/testing/boost_fixture.hpp>

#include <tests/support/checks.hpp>
#include <tests/support/counter.hpp>

namespace troupe::test {
namespace {

using namespace std::chrono_literals;
using testing::cluster;

constexpr int life_seeds = 15;

/// Appends each number as a digit, to one that it gets late.
struct late_starter {
  using interface = actor<takes<Number, Number>>;

  late_starter(actor_context& self, future<int> start) {
    self.hold_until(start.then(self, [this](int first) { digits = first; }));
  }

  interface::behavior_type make_behavior() {
    return {
        [this](const message<Number>& next) { return number(digits = (digits * 10) + next.body.value()); }};
  }

  std::int64_t digits = 0;
};

/// Answers each call after that many seconds.
struct napper {
  using interface = actor<takes<Number>>;

  napper(actor_context& context, other_messages policy) : self{context}, meanwhile{policy} {}

  interface::behavior_type make_behavior() {
    return {[this](const message<Number>& seconds) {
      return reply_with(self, self.node().sleep_async(seconds.body.value() * 1s), meanwhile);
    }};
  }

  actor_context& self;
  other_messages meanwhile;
};

/// Blocks for that many seconds, and then for a call.
struct blocker {
  using interface = actor<takes<Number, Number>, takes<Get>>;
  static constexpr bool own_thread = true;

  blocker(actor_context& context, counter_actor given) : self{context}, total{std::move(given)} {}

  interface::behavior_type make_behavior() {
    return {[this](const message<Number>& seconds) {
              CHECK_THROWS("an actor cannot make its node leave", self.node().leave());
              CHECK_THROWS("only it can complete", ready_future().then(self, [] {}).get());
              CHECK_THROWS("only it can complete", call(self, own_handle<interface>(self), message<Get>{}));
              self.node().sleep(seconds.body.value() * 1s);
              return call(self, total, seconds);
            },
            [](const message<Get>&) { return later<>; }};
  }

  actor_context& self;
  counter_actor total;
};

/// Drops its call on a thread of its own, and takes a second to leave the handler. It throws for 0, quits for
/// 1, and goes on for any other number.
struct slow_leaver {
  using interface = actor<takes<Number>>;
  static constexpr bool own_thread = true;

  explicit slow_leaver(actor_context& context) : self{context} {}

  interface::behavior_type make_behavior() {
    return {[this](const message<Number>& how) {
      const std::shared_ptr<node> lingering{
          &self.node(), [](node* home) { std::ignore = home->sleep_async(1s).get_result(); }};
      const deferred<> dropped{self};
      if (how.body.value() == 0) {
        throw std::runtime_error{"out of luck"};
      }
      if (how.body.value() == 1) {
        self.quit({});
      }
      return later<>;
    }};
  }

  actor_context& self;
};

/// Sums, with its siblings, the number times 10 to the power of its index.
struct summer {
  using interface = actor<takes<Number, Echo>>;
  using arguments = Number;

  summer(actor_context& context, const message<Number>& failing_index) : self{context} {
    if (self.place().index == failing_index.body.value()) {
      throw std::runtime_error{"this member cannot start"};
    }
    if (self.place().index + 100 == failing_index.body.value()) {
      self.hold_until(self.node().sleep_async(1s).then([] { throw std::runtime_error{"no device"}; }));
      return;
    }
    self.hold_until(group::form_async(self, siblings(self)).then(self, [this](group formed) {
      team = std::move(formed);
    }));
  }

  interface::behavior_type make_behavior() {
    return {[this](const message<Number>& given) {
      const auto own = static_cast<double>(given.body.value()) * std::pow(10, team->rank());
      const array values{std::vector(100'000, own)};
      return reply_with(self,
                        team->allreduce_async(values).then([values] { return message<Echo>{{}, {values}}; }));
    }};
  }

  actor_context& self;
  std::optional<group> team;
  std::shared_ptr<int> counted = living;
  static inline const auto living = std::make_shared<int>();
};

/// Adds 1 to the counter that it is told of, and answers with its own address.
struct go_between {
  using interface = actor<takes<Introduce, Introduce>>;
  using arguments = Get;

  go_between(actor_context& context, const message<Get>& /*nothing*/) : self{context} {}

  interface::behavior_type make_behavior() {
    return {[this](const message<Introduce>& other) {
      const auto total = handle_at<counter_actor>(self, other.body.actor());
      return reply_with(self, call_async(self, total, number(1)).then(self, [this](const message<Number>&) {
        message<Introduce> own;
        *own.body.mutable_actor() = address_of(self, own_handle<interface>(self));
        return own;
      }));
    }};
  }

  actor_context& self;
};

BOOST_FIXTURE_TEST_SUITE(actor_life_test, testing::boost_fixture)

BOOST_AUTO_TEST_CASE(messages_wait_in_order_until_an_actor_has_started) {
  explore({}, life_seeds, [](cluster& job) {
    job.run([](node& home) {
      const auto slow = spawn<late_starter>(home, home.sleep_async(1min).then([] { return 9; }));
      send(home, slow, number(1));
      send(home, slow, number(2));
      BOOST_TEST(call(home, slow, number(3)).body.value() == 9123);

      const auto failing = spawn<late_starter>(
          home, home.sleep_async(1s).then([]() -> int { throw std::runtime_error{"no device"}; }));
      CHECK_THROWS("no device", call(home, failing, number(1)));

      const promise<int> never{home};
      std::ignore = spawn<late_starter>(home, never.get_future());  // It does not keep the node from leaving.
    });
  });
}

BOOST_AUTO_TEST_CASE(other_messages_can_wait_for_a_reply) {
  cluster{{}}.run([](node& home) {
    for (const auto& [policy, seconds] : {std::pair{other_messages::go_on, 1}, {other_messages::wait, 6}}) {
      const auto sleeper = spawn<napper>(home, policy);
      const time_point start = home.now();
      send(home, sleeper, number(5));
      call(home, sleeper, number(1));
      BOOST_TEST((home.now() - start) / 1s == seconds);
    }
  });
}

BOOST_AUTO_TEST_CASE(an_actor_with_a_thread_may_block_and_holds_up_no_other) {
  explore({.nodes = 2}, life_seeds, [](cluster& job) {
    from_rank_0(job, [](node& home) {
      const counter_actor total = spawn_on<counter>(home, 1, number(0));
      const auto slow = spawn<blocker>(home, total);
      auto first = call_async(home, slow, number(100));
      auto second = call_async(home, slow, number(1));
      BOOST_TEST(call(home, spawn<blocker>(home, total), number(10)).body.value() == 10);
      BOOST_TEST(first.get().body.value() == 110);
      BOOST_TEST(second.get().body.value() == 111);
      CHECK_THROWS("without making a deferred", call(home, slow, message<Get>{}));
      send(home, slow, number(1'000'000));
    });
    BOOST_TEST((job.elapsed() < 200s));  // Leaving has ended its last wait.
  });
}

BOOST_AUTO_TEST_CASE(a_call_that_blocks_a_thread_of_a_leaving_node_fails_as_any_other) {
  cluster{{.nodes = 2}}.run([](node& home) {
    if (home.rank() == 1) {
      give_name(home, spawn<blocker>(home, spawn<counter>(home)), "slow");
      home.sleep(1s);
    } else {
      const auto outcome = call_async(home, find<blocker::interface>(home, "slow"), number(100)).get_result();
      BOOST_TEST((outcome.failure().code() == errc::lost_peer));
    }
  });
}

BOOST_AUTO_TEST_CASE(a_call_that_an_ending_thread_drops_hears_why_it_ends) {
  explore({}, life_seeds, [](cluster& job) {
    job.run([](node& home) {
      CHECK_THROWS("out of luck", call(home, spawn<slow_leaver>(home), number(0)));
      CHECK_THROWS("has ended", call(home, spawn<slow_leaver>(home), number(1)));
      const auto survivor = spawn<slow_leaver>(home);
      CHECK_THROWS("without an answer", call(home, survivor, number(2)));
    });
  });
}

BOOST_AUTO_TEST_CASE(a_crash_unwinds_an_actors_thread) {
  explore({.nodes = 2}, life_seeds, [](cluster& job) {
    job.at(5s, [&] { job.crash(1); });
    job.run([](node& home) {
      if (home.rank() == 1) {
        give_name(home, spawn<blocker>(home, spawn<counter>(home)), "slow");
      } else {
        CHECK_THROWS("rank 1", call(home, find<blocker::interface>(home, "slow"), number(100)));
      }
      home.barrier();
    });
  });
}

BOOST_AUTO_TEST_CASE(a_group_of_actors_is_called_as_one_and_two_may_share_a_node) {
  for (const bool shared_memory : {false, true}) {
    explore({.nodes = 3, .shared_memory = shared_memory}, 5, [](cluster& job) {
      job.run([](node& home) {
        offer<summer>(home);
        if (home.rank() == 0) {
          const auto members = spawn_group<summer>(home, {2, 0, 2, 1, 0}, number(-1));
          const auto alike = call(home, members, number(1));
          const auto apart =
              call(home, members, std::vector{number(1), number(2), number(3), number(4), number(5)});
          for (std::size_t i = 0; i < members.size(); ++i) {
            BOOST_TEST(values_of<double>(alike.at(i).arrays.at(0)) == std::vector(100'000, 11'111.0));
            BOOST_TEST(values_of<double>(apart.at(i).arrays.at(0)) == std::vector(100'000, 54'321.0));
          }
          CHECK_THROWS("1 requests for 5 actors", call(home, members, std::vector{number(1)}));
          stop(home, members);

          CHECK_THROWS("this member cannot start", spawn_group<summer>(home, {0, 1, 2}, number(1)));
          home.sleep(1s);
          BOOST_TEST(summer::living.use_count() == 1);

          const auto stuck = spawn_group<summer>(home, {0, 1, 2}, number(101));
          CHECK_THROWS("its group could not start: troupe::test::summer on rank 1 failed: no device",
                       call(home, stuck[2], number(1)));
          stop(home, stuck);
        }
        home.barrier();
      });
    });
  }
}

BOOST_AUTO_TEST_CASE(a_member_that_starts_after_its_group_was_given_up_is_stopped) {
  cluster{{.nodes = 2}}.run([](node& home) {
    if (home.rank() == 0) {
      CHECK_THROWS("rank 1 to call offer<",
                   spawn_group_async<summer>(home, {0, 1}, number(-1)).within(1s).get());
    }
    home.barrier();
    offer<summer>(home);
    home.sleep(1s);
    BOOST_TEST(summer::living.use_count() == 1);
    home.barrier();
  });
}

BOOST_AUTO_TEST_CASE(handles_and_names_travel_inside_messages) {
  explore({.nodes = 3}, life_seeds, [](cluster& job) {
    job.run([](node& home) {
      offer<counter>(home);
      offer<go_between>(home);
      if (home.rank() == 0) {
        const counter_actor total = spawn_on<counter>(home, 1, number(0));
        give_name(home, total, "total");
        auto middle = spawn_on<go_between>(home, 2, {});
        message<Introduce> request;
        for (const counter_actor& handle : {total, find<counter_actor>(home, "total")}) {
          *request.body.mutable_actor() = address_of(home, handle);
          middle = handle_at<go_between::interface>(home, call(home, middle, request).body.actor());
        }
        BOOST_TEST(add(home, total, 0) == 2);

        CHECK_THROWS("does not take troupe.test.Number",
                     add(home, handle_at<counter_actor>(home, address_of(home, middle)), 1));
        CHECK_THROWS("address is empty", handle_at<counter_actor>(home, {}));
        stop(home, total);
        *request.body.mutable_actor() = address_of(home, total);
        CHECK_THROWS("has ended", call(home, middle, request));
      }
      home.barrier();
    });
  });
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::test
