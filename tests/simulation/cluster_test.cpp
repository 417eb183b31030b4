// The kit itself: replay, reports and faults.

#include <troupe/runtime/loop/environment.hpp>
#include <troupe/runtime/testing/boost_fixture.hpp>

#include <tests/support/checks.hpp>
#include <tests/support/counter.hpp>

#include <set>

namespace troupe::test {
namespace {

using namespace std::chrono_literals;
using testing::cluster;

/// Each rank adds to one counter. Gives the totals that they saw, which show the order of their calls.
std::vector<std::int64_t> race(cluster& job) {
  std::vector<std::int64_t> totals(3);
  job.run([&](node& home) {
    if (home.rank() == 3) {
      give_name(home, spawn<counter>(home), "shared");
    } else {
      totals[home.rank()] = add(home, find<counter_actor>(home, "shared"), 1);
    }
    home.barrier();
  });
  return totals;
}

/// How long a call from rank 0 to rank 1 takes after `fault`.
duration time_round_trip(cluster& job, const std::function<void()>& fault) {
  duration taken{};
  job.run([&](node& home) {
    offer<counter>(home);
    if (home.rank() == 0) {
      const counter_actor remote = spawn_on<counter>(home, 1, number(0));
      const time_point start = home.now();
      fault();
      add(home, remote, 1);
      taken = home.now() - start;
    }
    home.barrier();
  });
  return taken;
}

BOOST_FIXTURE_TEST_SUITE(cluster_test, testing::boost_fixture)

BOOST_AUTO_TEST_CASE(a_seed_fixes_the_trace_and_other_seeds_give_every_order) {
  std::set<std::uint64_t> hashes;
  std::set<std::vector<std::int64_t>> orders;
  for (std::uint64_t seed = 0; seed < 60; ++seed) {
    cluster first{{.nodes = 4, .seed = seed}};
    cluster second{{.nodes = 4, .seed = seed}};
    BOOST_TEST(*orders.insert(race(first)).first == race(second));
    BOOST_TEST(*hashes.insert(first.trace_hash()).first == second.trace_hash());
  }
  BOOST_TEST(hashes.size() == 60U);
  BOOST_TEST(orders.size() == 6U);
}

BOOST_AUTO_TEST_CASE(a_failure_gives_the_first_cause_the_last_messages_and_the_seed) {
  cluster job{{.nodes = 3, .seed = 41}};
  const std::string report = thrown_by([&] {
    job.run([] {
      node home = node::join();
      if (home.rank() != 1) {
        call(home, find<counter_actor>(home, "counter"), message<Hang>{});
      }
      const counter_actor own = spawn<counter>(home);
      give_name(home, own, "counter");
      add(home, own, 77);
      throw std::logic_error{"the culprit"};
    });
  });
  CHECK_CONTAINS(report, "rank 1 failed: the culprit");
  CHECK_CONTAINS(report, "rank 1 -> counter on rank 1: troupe.test.Number {value: 77}");
  CHECK_CONTAINS(report, "TROUPE_SEED=41");
}

BOOST_AUTO_TEST_CASE(a_deadlock_says_who_waits_for_whom) {
  cluster job{{.nodes = 3, .failure_timeout = testing::forever}};
  const std::string report = thrown_by([&] {
    job.run([&](node& home) {
      offer<counter>(home);
      if (home.rank() == 2) {
        job.freeze(2);
      }
      call(home, spawn_on<counter>(home, 1 - home.rank(), number(0)), message<Hang>{});
    });
  });
  CHECK_CONTAINS(report, "deadlock");
  CHECK_CONTAINS(report, "rank 0 waits for counter on rank 1 to answer troupe.test.Hang");
  CHECK_CONTAINS(report, "rank 1 waits for counter on rank 0 to answer troupe.test.Hang");
  CHECK_CONTAINS(report, "rank 2 is frozen");
  BOOST_CHECK(job.elapsed() < 1s);
}

BOOST_AUTO_TEST_CASE(a_run_that_never_ends_is_stopped) {
  cluster job{{.max_events = 2000}};
  CHECK_THROWS("used up max_events", job.run([](node& home) {
    while (true) {
      home.sleep(1s);
    }
  }));
}

BOOST_AUTO_TEST_CASE(delays_partitions_and_freezes_lose_nothing) {
  const auto check = [this](const std::function<void(cluster&)>& fault) {
    explore({.nodes = 2, .failure_timeout = 12s}, 5, [&](cluster& job) {
      const duration taken = time_round_trip(job, [&] { fault(job); });
      BOOST_CHECK(taken >= 10s && taken < 11s);
    });
  };
  check([](cluster& job) { job.delay(0, 1, 5s); });
  check([](cluster& job) { job.partition({1}, 10s); });
  check([](cluster& job) { job.freeze(1, 10s); });
}

BOOST_AUTO_TEST_CASE(a_broken_link_drops_exactly_one_end) {
  explore({.nodes = 3}, 25, [](cluster& job) {
    int survivors = 0;
    job.at(1s, [&] { job.break_link(0, 1); });
    job.run([&](node& home) {
      if (const result<loss> lost = home.next_loss_async().get_result()) {
        BOOST_TEST(lost.value().rank < 2);
        home.barrier();
        ++survivors;
      }
    });
    BOOST_TEST(survivors == 2);
  });
}

BOOST_AUTO_TEST_CASE(a_node_that_is_dropped_at_a_barrier_hears_why) {
  explore({.nodes = 3}, 20, [](cluster& job) {
    job.at(50ms, [&] { job.break_link(1, 2); });
    std::vector<std::string> outcomes;
    job.run([&](node& home) {
      home.sleep(home.rank() == 0 ? 100ms : 0ms);
      outcomes.push_back(thrown_by([&] { home.barrier(); }));
    });
    BOOST_TEST(std::erase(outcomes, "nothing was thrown") == 2U);
    CHECK_CONTAINS(outcomes.at(0), "the connection was reset");
  });
}

BOOST_AUTO_TEST_CASE(a_crashed_node_does_nothing_more_and_can_start_again) {
  explore({.nodes = 2}, 25, [](cluster& job) {
    int starts = 0;
    int ends = 0;
    job.at(1s, [&] { job.restart(1); });
    job.run([&](node& home) {
      if (home.rank() == 1) {
        ++starts;
        home.sleep(1min);
        ++ends;
      } else {
        BOOST_TEST(home.next_loss().rank == 1);
        home.sleep(1s);
        BOOST_TEST(home.members().size() == 2U);
      }
    });
    BOOST_TEST(starts == 2);
    BOOST_TEST(ends == 1);
  });
}

BOOST_AUTO_TEST_CASE(a_crash_tears_only_what_was_not_synced) {
  const std::vector<std::byte> contents(1000, std::byte{7});
  std::set<std::int64_t> torn_sizes;
  for (std::uint64_t seed = 0; seed < 10; ++seed) {
    cluster job{{.seed = seed}};
    job.run([&](node& home) {
      job.fail_writes(0);
      CHECK_THROWS("full: No space left", home.disk().write("full", contents));
      BOOST_TEST(home.disk().size("full") < 1000);
      home.disk().write("safe", contents);
      home.disk().sync("safe");
      home.disk().write("draft", contents);
      home.disk().rename("draft", "unsafe");
      job.crash(0);
      BOOST_ERROR("the program went on after its crash");
    });
    BOOST_CHECK(job.disk().read_all("safe") == contents);
    BOOST_TEST(!job.disk().exists("draft"));
    torn_sizes.insert(job.disk().size("unsafe"));
  }
  BOOST_TEST(torn_sizes.size() > 5U);
}

BOOST_AUTO_TEST_CASE(under_any_faults_every_call_ends_with_an_answer_or_a_lost_peer) {
  const testing::random_faults faults{.delays = 1,
                                      .partitions = 1,
                                      .freezes = 1,
                                      .broken_links = 1,
                                      .crashes = 1,
                                      .restarts = 1,
                                      .until = 30ms,
                                      .longest = 10ms};
  int answered = 0;
  explore({.nodes = 5, .faults = faults}, 300, [&](cluster& job) {
    job.run([&] {
      try {
        node home = node::join();
        offer<counter>(home);
        for (int round = 0; round < 10; ++round) {
          for (const int rank : home.members()) {
            try {
              answered += static_cast<int>(add(home, spawn_on<counter>(home, rank, number(0)), 1));
            } catch (const error& failure) {
              BOOST_CHECK_MESSAGE(failure.code() == errc::lost_peer, failure.what());
            }
          }
        }
      } catch (const error& failure) {
        BOOST_CHECK_MESSAGE(failure.code() == errc::lost_peer, failure.what());
      }
    });
  });
  BOOST_TEST(answered > 0);
}

BOOST_AUTO_TEST_CASE(only_a_deferral_that_lives_hears_of_a_termination) {
  cluster job{{}};
  std::set<std::string> told;
  job.run([&](node& home) {
    const auto defer = [&](const char* name) {
      return environment_of(home).defer_termination([&told, name] { told.insert(name); });
    };
    const auto early = defer("early");
    job.terminate(0);
    const auto late = defer("late");
    defer("dropped").reset();
    home.sleep(1s);
  });
  BOOST_TEST((told == std::set<std::string>{"early", "late"}));
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::test
