// Actors on other nodes: calls, names, supervision and latest values.

#include <troupe/runtime/latest.hpp>
#include <troupe/runtime/links/link_table.hpp>
#include <troupe/runtime/node/node_core.hpp>
#include <troupe/runtime/testing/boost_fixture.hpp>

#include <tests/support/captured_log.hpp>
#include <tests/support/checks.hpp>
#include <tests/support/counter.hpp>

namespace troupe::test {
namespace {

using namespace std::chrono_literals;
using testing::cluster;

constexpr int seeds = 25;

struct parent {
  using interface = actor<takes<Get>>;

  parent(actor_context& self, int restarts) {
    supervise<counter>(self, "child", number(0), {.ranks = {1}, .max_restarts = restarts});
  }

  static interface::behavior_type make_behavior() {
    return {[](const message<Get>&) {}};
  }
};

/// Another class that is named "counter".
struct impostor : counter {
  using counter::counter;
};

BOOST_FIXTURE_TEST_SUITE(remote_test, testing::boost_fixture)

BOOST_AUTO_TEST_CASE(calls_arrive_in_order_and_exceptions_keep_their_text) {
  explore({.nodes = 2}, seeds, [](cluster& job) {
    from_rank_0(job, [](node& home) {
      const counter_actor remote = spawn_on<counter>(home, 1, number(100));
      std::vector<future<message<Number>>> totals;
      totals.reserve(20);
      for (int i = 0; i < 20; ++i) {
        totals.push_back(call_async(home, remote, number(1)));
      }
      for (std::int64_t expected = 100; const auto& total : when_all(std::move(totals)).get()) {
        BOOST_TEST(total.body.value() == ++expected);
      }
      CHECK_THROWS("counter on rank 1 failed: out of cheese", call(home, remote, text("out of cheese")));
      CHECK_THROWS("out of cheese", add(home, remote, 1));
      CHECK_THROWS("a negative start", spawn_on<counter>(home, 1, number(-1)));
      CHECK_THROWS("rank 7 is not in this job", spawn_on<counter>(home, 7, number(0)));
    });
  });
}

BOOST_AUTO_TEST_CASE(calls_by_name_and_by_handle_keep_one_order_that_stop_comes_last_in) {
  explore({.nodes = 2}, seeds, [](cluster& job) {
    from_rank_0(job, [&](node& home) {
      const counter_actor direct = spawn_on<counter>(home, static_cast<int>(job.seed() % 2), number(0));
      give_name(home, direct, "a");
      give_name(home, direct, "b");
      auto by_name = call_async(home, find<counter_actor>(home, "a"), number(1));
      BOOST_TEST(add(home, direct, 10) == 11);
      BOOST_TEST(by_name.get().body.value() == 1);

      auto last = call_async(home, find<counter_actor>(home, "b"), number(100));
      stop(home, direct);
      BOOST_TEST(last.get().body.value() == 111);
    });
  });
}

BOOST_AUTO_TEST_CASE(calls_that_have_waited_for_a_name_go_first_once_it_is_given) {
  explore({.nodes = 2, .faults = {.delays = 2, .longest = 20ms}}, 4 * seeds, [](cluster& job) {
    const int giver = static_cast<int>(job.seed() % 2);
    proto::ActorAddress address;
    job.run([&](node& home) {
      future<message<Number>> early;
      const auto by_name = find<counter_actor>(home, "late");
      if (home.rank() == 0) {
        early = call_async(home, by_name, number(1));
      }
      const counter_actor own = spawn<counter>(home);
      if (home.rank() == giver) {
        give_name(home, own, "late");
      }
      if (giver == 0 && home.rank() == 0) {
        BOOST_TEST(add(home, own, 10) == 11);
      }
      address = home.rank() == giver ? address_of(home, own) : address;
      home.barrier();
      if (home.rank() == 0) {
        auto later_one = call_async(home, by_name, number(100));
        stop(home, handle_at<counter_actor>(home, address));
        BOOST_TEST(early.get().body.value() == 1);
        BOOST_TEST(later_one.get().body.value() >= 101);
      }
      home.barrier();
    });
  });
}

BOOST_AUTO_TEST_CASE(a_callback_that_throws_stops_no_other_message) {
  const captured_log log;
  cluster job{{.nodes = 2}};
  from_rank_0(job, [](node& home) {
    const counter_actor remote = spawn_on<counter>(home, 1, number(0));
    call_async(home, remote, number(1)).on_ready([](const auto&) { throw std::runtime_error{"careless"}; });
    BOOST_TEST(add(home, remote, 1) == 2);
  });
  CHECK_CONTAINS(log.text(), "careless");
}

BOOST_AUTO_TEST_CASE(a_name_lasts_as_long_as_its_actor_and_not_as_its_giver) {
  explore({.nodes = 3}, seeds, [](cluster& job) {
    job.at(1s, [&] { job.crash(1); });
    job.run([&](node& home) {
      offer<counter>(home);
      if (home.rank() == 1) {
        give_name(home, spawn_on<counter>(home, 2, number(5)), "worker");
      } else if (home.rank() == 0) {
        home.sleep(60s);
        const auto worker = find<counter_actor>(home, "worker");
        BOOST_TEST(add(home, worker, 1) == 6);
        CHECK_THROWS("boom", call(home, worker, text("boom")));
        CHECK_THROWS("boom", add(home, worker, 1));
        give_name(home, spawn<counter>(home), "worker");
      }
      home.barrier();
    });
  });
}

BOOST_AUTO_TEST_CASE(a_failure_that_no_caller_sees_is_logged) {
  const captured_log log;
  cluster job{{.nodes = 2}};
  from_rank_0(job, [](node& home) {
    send(home, spawn_on<counter>(home, 1, number(0)), text("nobody asked"));
    home.sleep(1s);
  });
  CHECK_CONTAINS(log.text(), "warning [rank 1, counter] counter on rank 1 failed: nobody asked");
}

BOOST_AUTO_TEST_CASE(a_wait_for_an_offer_or_a_name_says_so_in_the_log_and_in_its_error) {
  const captured_log log;
  cluster{{.nodes = 2}}.run([&](node& home) {
    if (home.rank() == 0) {
      auto spawned = spawn_on_async<counter>(home, 1, number(0)).within(1min);
      auto called = call_async(home, find<counter_actor>(home, "mistyped"), number(0)).within(1min);
      home.sleep(6s);
      CHECK_CONTAINS(log.text(), "offer");
      CHECK_CONTAINS(log.text(), "still waiting for an actor to be given the name 'mistyped'");
      CHECK_THROWS("offer", spawned.get());
      CHECK_THROWS("'mistyped', a name that nobody has", called.get());
    }
    home.barrier();
  });
}

BOOST_AUTO_TEST_CASE(a_crash_fails_pending_and_later_calls_at_once) {
  explore({.nodes = 3}, seeds, [](cluster& job) {
    from_rank_0(job, [&](node& home) {
      const counter_actor remote = spawn_on<counter>(home, 2, number(0));
      auto pending = call_async(home, remote, message<Hang>{});
      job.crash(2);
      CHECK_THROWS("rank 2 (pid 1003 on host node2) was lost", pending.get());
      CHECK_THROWS("was lost", add(home, remote, 1));
      BOOST_TEST(home.next_loss().rank == 2);
      BOOST_TEST(home.members() == (std::vector{0, 1}));
    });
    BOOST_CHECK(job.elapsed() < 1s);
  });
}

BOOST_AUTO_TEST_CASE(one_name_on_every_node) {
  explore({.nodes = 4}, seeds, [](cluster& job) {
    job.run([](node& home) {
      give_name(home, spawn<counter>(home), "counter", name_scope::node);
      const auto replies = call_everywhere<counter_actor>(home, "counter", message<Get>{});
      BOOST_REQUIRE(replies.size() == 4U);
      for (int rank = 0; rank < 4; ++rank) {
        BOOST_TEST(replies[rank].body.value() == rank);
      }
      CHECK_THROWS("is taken", give_name(home, spawn<counter>(home), "counter", name_scope::node));
      CHECK_THROWS("calling actor 'nobody'",
                   call_async(home, find<counter_actor>(home, "nobody"), number(1)).within(1s).get());
      home.barrier();
    });
  });
}

BOOST_AUTO_TEST_CASE(a_name_follows_restarts_until_they_run_out) {
  explore({.nodes = 3}, seeds, [](cluster& job) {
    from_rank_0(job, [&](node& home) {
      const counter_actor kept =
          supervise<counter>(home, "kept", number(10), {.ranks = {1, 2}, .max_restarts = 2});
      BOOST_TEST(add(home, kept, 1) == 11);
      CHECK_THROWS("the first cause", call(home, kept, text("the first cause")));
      BOOST_TEST(add(home, kept, 2) == 12);
      BOOST_TEST(rank_of(home, kept) == 1);

      job.crash(1);
      home.next_loss();
      BOOST_TEST(rank_of(home, kept) == 2);

      CHECK_THROWS("the last straw", call(home, kept, text("the last straw")));
      CHECK_THROWS("gave up on 'kept' after 2 restarts: counter on rank 1 failed: the first cause",
                   add(home, kept, 1));
    });
  });
}

BOOST_AUTO_TEST_CASE(failures_climb_to_the_parent_and_children_end_with_it) {
  explore({.nodes = 2}, seeds, [](cluster& job) {
    from_rank_0(job, [&](node& home) {
      const auto child = find<counter_actor>(home, "child");
      const auto supervisor = spawn<parent>(home, 0);
      BOOST_TEST(rank_of(home, child) == 1);
      if (job.seed() % 2 == 0) {
        send(home, child, text("deep down"));
        CHECK_THROWS("counter on rank 1 failed: deep down", await_end(home, supervisor));
      } else {
        stop(home, supervisor);
        await_end(home, child);
      }
    });
  });
}

BOOST_AUTO_TEST_CASE(a_child_ends_with_its_supervisors_node) {
  explore({.nodes = 3}, seeds, [](cluster& job) {
    job.run([&](node& home) {
      offer<counter>(home);
      if (home.rank() == 2) {
        spawn<parent>(home, 0);
      } else if (home.rank() == 0) {
        const auto child = find<counter_actor>(home, "child");
        BOOST_TEST(add(home, child, 100) == 100);
        job.crash(2);
        home.sleep(1s);
        BOOST_TEST(add(home, supervise<counter>(home, "child", number(0)), 1) == 1);
      }
      home.barrier();
    });
  });
}

BOOST_AUTO_TEST_CASE(a_taken_name_is_refused_and_a_stopped_actors_is_free) {
  explore({.nodes = 2}, seeds, [](cluster& job) {
    from_rank_0(job, [](node& home) {
      const counter_actor first = supervise<counter>(home, "kept", number(10), {.ranks = {1}});
      CHECK_THROWS("is taken", supervise<counter>(home, "kept", number(20)));
      stop(home, first);
      const counter_actor second = spawn_on<counter>(home, 1, number(30));
      give_name(home, second, "kept");
      stop(home, second);
      BOOST_TEST(add(home, supervise<counter>(home, "kept", number(40)), 1) == 41);
      CHECK_THROWS("both named 'counter'", offer<impostor>(home));
    });
  });
}

BOOST_AUTO_TEST_CASE(a_host_that_leaves_costs_one_restart) {
  explore({.nodes = 2}, seeds, [](cluster& job) {
    job.run([](node& home) {
      offer<counter>(home);
      if (home.rank() == 1) {
        home.sleep(1s);
        return;
      }
      const counter_actor kept =
          supervise<counter>(home, "kept", number(0), {.ranks = {1}, .max_restarts = 1});
      BOOST_TEST(rank_of(home, kept) == 1);
      home.sleep(2s);
      BOOST_TEST(rank_of(home, kept) == 0);
    });
  });
}

BOOST_AUTO_TEST_CASE(a_name_that_a_dead_rank_never_gave_fails_its_calls) {
  explore({.nodes = 2}, seeds, [](cluster& job) {
    from_rank_0(job, [&](node& home) {
      auto pending = call_async(home, find<counter_actor>(home, "early", 1), number(1));
      job.crash(1);
      CHECK_THROWS("was lost", pending.get());
      CHECK_THROWS("was lost", add(home, find<counter_actor>(home, "late", 1), 1));
      CHECK_THROWS("rank 9 is not in this job", add(home, find<counter_actor>(home, "late", 9), 1));
    });
  });
}

BOOST_AUTO_TEST_CASE(polling_and_cancelling_lose_no_value_and_a_publishers_name_is_free_at_once) {
  explore({}, 5, [](cluster& job) {
    job.run([](node& home) {
      std::optional<publisher<Number>> writer;
      writer.emplace(home, "weights");
      writer.emplace(home, "weights");
      home.sleep(1s);
      subscriber<Number> reader{home, "weights"};
      for (int poll = 0; poll < 1100; ++poll) {
        BOOST_REQUIRE(!reader.next_async().within(1ms).get_result());
      }
      reader.next_async().cancel();
      writer->publish(number(5));
      home.sleep(1s);
      BOOST_TEST(reader.next().body.value() == 5);
    });
  });
}

BOOST_AUTO_TEST_CASE(heartbeats_do_not_hide_a_deadlock_and_a_refused_blocking_call_is_not_sent) {
  struct beater : counter {
    beater(actor_context& context, const counter_actor& other) : counter{context} {
      CHECK_THROWS("a blocking call inside an actor", add(self, other, 1));
      beat();
    }
    void beat() {
      self.heartbeat(1s, [this] {
        total += 1;
        beat();
      });
    }
  };
  cluster job{{}};
  CHECK_THROWS("deadlock", job.run([](node& home) {
    const counter_actor other = spawn<counter>(home);
    const counter_actor beating = spawn<beater>(home, other);
    home.sleep(3500ms);
    BOOST_TEST(add(home, beating, 0) == 3);
    BOOST_TEST(add(home, other, 0) == 0);
    call(home, beating, message<Hang>{});
  }));
}

BOOST_AUTO_TEST_CASE(a_thread_that_floods_is_slowed_down) {
  explore({.nodes = 2, .failure_timeout = 2min}, 2, [](cluster& job) {
    from_rank_0(job, [&](node& home) {
      const counter_actor remote = spawn_on<counter>(home, 1, number(0));
      job.freeze(1, 1min);
      int sent_at_once = 0;
      for (int i = 0; i < 3000; ++i) {
        send(home, remote, number(1));
        sent_at_once += job.elapsed() < 1min ? 1 : 0;
      }
      BOOST_TEST(sent_at_once == 1024);
      BOOST_TEST(add(home, remote, 0) == 3000);
    });
  });
}

BOOST_AUTO_TEST_CASE(a_publisher_never_waits_for_a_frozen_reader) {
  explore({.nodes = 2, .failure_timeout = 2min}, 3, [](cluster& job) {
    std::vector<std::int64_t> read;
    job.run([&](node& home) {
      if (home.rank() == 0) {
        publisher<Number> latest{home, "weights"};
        latest.publish(number(0));
        home.barrier();
        job.freeze(1, 1min);
        for (int i = 1; i <= 3000; ++i) {
          latest.publish(number(i));
        }
        BOOST_CHECK(job.elapsed() < 1s);
        home.barrier();
        return;
      }
      subscriber<Number> latest{home, "weights"};
      read.push_back(latest.next().body.value());
      home.barrier();
      while (read.back() < 3000) {
        read.push_back(latest.next().body.value());
      }
      home.barrier();
      BOOST_CHECK(latest.next_async().get_result().failure().code() == errc::lost_peer);
    });
    BOOST_TEST(read.size() <= 3U);
  });
}

// A new head's answer lists the members that it has dropped.
BOOST_AUTO_TEST_CASE(an_answer_can_end_the_link_to_a_node_whose_messages_are_unread) {
  for (const bool shared_memory : {false, true}) {
    explore({.nodes = 3, .shared_memory = shared_memory}, seeds, [](cluster& job) {
      job.run([&](node& home) {
        offer<counter>(home);
        if (home.rank() != 0) {
          home.sleep(1s);
          return;
        }
        const counter_actor bearer = spawn_on<counter>(home, 1, number(0));
        const counter_actor dropped = spawn_on<counter>(home, 2, number(0));
        auto calls = [&] {
          const node_access core{home};
          const std::uint64_t banned =
              std::ranges::find_if(core->links().member_links(), [](const auto& entry) {
                return entry.second->peer().rank() == 2;
              })->first;
          job.freeze(0, 10ms);  // Both answers arrive meanwhile.
          return std::pair{call_async(home, bearer, number(1)).then([&home, banned](const message<Number>&) {
                             node_core::of(home).links().ban(banned, {errc::lost_peer, "it was dropped"});
                           }),
                           call_async(home, dropped, number(1))};
        }();
        calls.first.get();
        const result<message<Number>> unread = calls.second.get_result();
        BOOST_CHECK(unread || unread.failure().code() == errc::lost_peer);
        CHECK_THROWS("it was dropped", add(home, dropped, 1));
        BOOST_TEST(add(home, bearer, 1) == 2);
      });
    });
  }
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::test
