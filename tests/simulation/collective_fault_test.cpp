#include <troupe/runtime/testing/boost_fixture.hpp>

#include <tests/support/checks.hpp>
#include <tests/support/conformance.hpp>

#include <numeric>

namespace troupe::test {
namespace {

using namespace std::chrono_literals;

struct any_topology : testing::boost_fixture {
  /// Runs `program` on each rank in both topologies and over shared memory, with small chunks.
  void try_out(testing::cluster_options options, int seeds,
               const std::function<void(testing::cluster&, node&)>& program) {
    for (const int way : {0, 1, 2}) {
      const topology shape = way == 1 ? topology::star : topology::peers;
      options.shared_memory = way == 2;
      explore(options, seeds, [&](testing::cluster& job) {
        job.run([&] {
          node home = node::join({.topology = shape});
          set_tuning(home, tiny_chunks);
          program(job, home);
        });
      });
    }
  }
};

void check_that_it_works(group& members) {
  std::vector<int> ones(500, 1);
  members.allreduce(ones);
  BOOST_TEST(ones == std::vector<int>(500, members.size()));
}

BOOST_FIXTURE_TEST_SUITE(collective_fault_test, any_topology)

BOOST_AUTO_TEST_CASE(every_rank_hears_who_passed_what_and_nothing_is_written) {
  try_out({.nodes = 5}, 3, [](testing::cluster&, node& home) {
    group world{home};
    for (const std::size_t length : {2, 400}) {
      const std::vector<float> before(length, static_cast<float>(home.rank()));
      std::vector<float> values = before;
      const auto differ = [&](int odd_rank, const std::function<void()>& odd_call,
                              const std::string& expected) {
        const std::string text =
            thrown_by([&] { home.rank() == odd_rank ? odd_call() : world.reduce(values, 1); });
        CHECK_CONTAINS(text, "rank " + std::to_string(odd_rank) + " called " + expected);
        CHECK_CONTAINS(text, "called reduce (sum) of " + std::to_string(length) + " float32 with root 1");
        BOOST_TEST(values == before);
        check_that_it_works(world);
      };
      const std::string count = std::to_string(length);
      differ(0, [&] { world.barrier(); }, "barrier; ranks 1 to 4 called");
      differ(1, [&] { world.reduce(values, 2); }, "reduce (sum) of " + count + " float32 with root 2");
      differ(2, [&] { world.reduce(values, 1, reduce_op::max); }, "reduce (max)");
      differ(3, [&] { world.reduce(std::vector<int>(length), 1); }, "reduce (sum) of " + count + " int32");
      differ(4, [&] { world.reduce(std::vector<float>(999), 1); }, "reduce (sum) of 999 float32");
    }
  });
}

BOOST_AUTO_TEST_CASE(one_ranks_bad_arguments_fail_all_and_the_group_goes_on) {
  try_out({.nodes = 2}, 2, [](testing::cluster&, node& home) {
    group world{home};
    std::vector<float> four(4);
    const std::span<float> two = std::span{four}.first(2);
    const auto refused = [&](const std::string& reason, const std::function<void()>& bad_call) {
      CHECK_THROWS(home.rank() == 1 ? reason : "with bad arguments",
                   home.rank() == 1 ? bad_call() : world.barrier());
    };
    refused("read-only", [&] { world.allreduce(std::as_const(four)); });
    refused("no reduction number 99", [&] { world.allreduce(four, reduce_op{99}); });
    refused("the root is 2", [&] { world.broadcast(four, 2); });
    refused("float32[4] is not 2 times float32[3]", [&] { world.allgather(std::vector<float>(3), four); });
    refused("does not divide into 2", [&] { world.allgather(std::vector<float>(3)); });
    refused("overlap", [&] { world.allgather(two, four); });
    refused("overlap", [&] { world.all_to_all(four, four); });
    const array_view backwards{&four.back(), {element_type::float32, {4}}, {.strides = {-4}}};
    refused("overlap", [&] { world.all_to_all(backwards, four); });
    refused("do not cut", [&] { std::ignore = world.all_to_allv(four, std::vector<std::int64_t>{5, -1}); });
    refused("stride of 0",
            [&] { world.allreduce({four.data(), {element_type::float32, {4}}, {.strides = {0}}}); });
    refused("GPU memory",
            [&] { world.allreduce({four.data(), {element_type::float32, {4}}, {.on_gpu = true}}); });
    CHECK_THROWS("cannot send to", world.send(four, home.rank()));
    CHECK_THROWS(
        "from rank 0 to rank 1: the ranks disagree: rank 0 called transfer of 4 float32; rank 1 called "
        "transfer of 2",
        home.rank() == 0 ? world.send(four, 1) : world.receive(two, 0));
    CHECK_THROWS("must differ", group(home, {.ranks = {home.rank(), home.rank()}}));
    CHECK_THROWS("is not among", group(home, {.ranks = {1 - home.rank()}}));
    check_that_it_works(world);
  });
}

BOOST_AUTO_TEST_CASE(a_slow_rank_is_waited_for_and_one_that_never_calls_is_named) {
  try_out({.nodes = 6}, 3, [](testing::cluster&, node& home) {
    group world{home, {.timeout = 5s}};
    home.sleep(home.rank() == 3 ? 4900ms : 0ms);
    check_that_it_works(world);
    home.sleep(home.rank() == 3 ? 1min : 0min);
    const time_point start = home.now();
    CHECK_THROWS("call 2, broadcast of 1 int32 with root 0, has been stuck for 5 s: rank 3 has not called it",
                 world.broadcast(std::vector{1}, 0));
    BOOST_TEST((home.now() - start < (home.rank() == 3 ? 1ms : 5100ms)));
  });
}

BOOST_AUTO_TEST_CASE(a_frozen_rank_is_named_and_left_out) {
  try_out({.nodes = 3, .failure_timeout = 2min}, 5, [](testing::cluster& job, node& home) {
    group world{home, {.timeout = 5s}};
    if (home.rank() == 2) {
      job.freeze(2, 1min);
      home.sleep(1s);
      CHECK_THROWS("came too late", world.shrink());
      return;
    }
    CHECK_THROWS("rank 2 does not answer", world.barrier());
    group rest = world.shrink();
    BOOST_TEST((job.elapsed() < 7s));
    BOOST_TEST(rest.members() == (std::vector{0, 1}));
    check_that_it_works(rest);
  });
}

BOOST_AUTO_TEST_CASE(a_call_that_keeps_moving_may_outlast_the_timeout) {
  explore({.nodes = 2}, 3, [](testing::cluster& job) {
    job.run([&](node& home) {
      set_tuning(home, tiny_chunks);
      group world{home, {.timeout = 1s}};
      job.delay(0, 1, 200ms);
      const time_point start = home.now();
      world.allreduce(std::vector<float>(4000));
      BOOST_TEST((home.now() - start > 3s));
    });
  });
}

BOOST_AUTO_TEST_CASE(a_rank_that_is_done_early_waits_for_those_that_are_still_moving) {
  explore({.nodes = 3}, 3, [](testing::cluster& job) {
    job.run([&](node& home) {
      set_tuning(home, tiny_chunks);
      group world{home, {.timeout = 1s}};
      job.delay(0, 1, 200ms);
      const std::int64_t length = home.rank() == 0 ? 2000 : 0;
      std::ignore = world.all_to_allv(std::vector<float>(length), std::vector<std::int64_t>{0, length, 0});
      world.barrier();
      BOOST_TEST((job.elapsed() > 3s));
    });
  });
}

BOOST_AUTO_TEST_CASE(a_freeze_in_mid_transfer_is_reported_one_timeout_later) {
  try_out({.nodes = 3, .failure_timeout = 2min}, 5, [](testing::cluster& job, node& home) {
    group world{home, {.timeout = 10s}};
    if (home.rank() == 2) {
      job.at(job.elapsed() + 10ms, [&] { job.freeze(2, 1min); });
    }
    CHECK_THROWS("rank 2 does not answer", world.allreduce(std::vector<float>(100'000)));
    BOOST_TEST((home.rank() == 2 || job.elapsed() < 12s));
  });
}

BOOST_AUTO_TEST_CASE(last_parcels_that_are_lost_with_a_rank_that_has_left_fail_their_call) {
  explore({.nodes = 2}, 10, [](testing::cluster& job) {
    job.run([&](node& home) {
      std::optional<group> world{home};
      if (home.rank() == 0) {
        home.sleep(1s);
        job.delay(0, 1, 1min);
        world->broadcast(std::vector{1}, 0);
        world.reset();
        home.sleep(1s);
        job.break_link(0, 1);
        home.sleep(1s);
      } else {
        CHECK_THROWS("was lost", world->broadcast(std::vector{0}, 0));
        BOOST_TEST((job.elapsed() < 3s));
      }
    });
  });
}

BOOST_AUTO_TEST_CASE(one_ranks_shrink_makes_the_others_follow) {
  try_out({.nodes = 3}, 10, [](testing::cluster&, node& home) {
    group world{home};
    if (home.rank() != 0) {
      CHECK_THROWS("has left the group", world.barrier());
    }
    group next = world.shrink();
    BOOST_TEST(next.size() == 3);
    check_that_it_works(next);
    CHECK_THROWS("has called shrink", world.barrier());
    CHECK_THROWS("has called shrink", world.shrink());
  });
}

BOOST_AUTO_TEST_CASE(forming_names_who_is_missing_or_gone) {
  try_out({.nodes = 3}, 3, [](testing::cluster& job, node& home) {
    if (home.rank() == 1) {
      home.sleep(5s);
      job.crash(1);
      home.sleep(1s);
    }
    CHECK_THROWS("rank 1 did not ask for the same ranks and name within 2 s", group(home, {.timeout = 2s}));
    CHECK_THROWS("rank 1 (pid", group(home));
    group rest{home, {.ranks = {0, 2}}};
    check_that_it_works(rest);
  });
}

BOOST_AUTO_TEST_CASE(survivors_hear_of_a_loss_at_once_and_go_on) {
  int shrunk = 0;
  const testing::random_faults faults{.broken_links = 1, .crashes = 1, .from = 20ms, .until = 40ms};
  try_out({.nodes = 5, .faults = faults}, 40, [&](testing::cluster& job, node& home) {
    group world{home};
    while (true) {
      // All must leave the loop after the same call, so they agree on whether it is time.
      std::vector<int> values(700, 1);
      values[0] = job.elapsed() > 60ms ? 1 : 0;
      const std::string failure = thrown_by([&] { world.allreduce(values); });
      if (failure == "nothing was thrown") {
        BOOST_TEST(std::reduce(values.begin() + 1, values.end()) == 699 * world.size());
        if (values[0] > 0) {
          break;
        }
      } else {
        if (thrown_by([&] { world = world.shrink(); }) != "nothing was thrown") {
          // This is the end of the broken link that was dropped. It may hear of that first, or of the link.
          const std::string dropped = "the job has dropped this node";
          BOOST_TEST((contains(failure, "was lost") || contains(failure, dropped)), failure);
          CHECK_THROWS(dropped, home.barrier());
          return;
        }
        CHECK_CONTAINS(failure, "was lost");
        ++shrunk;
      }
    }
    BOOST_TEST((job.elapsed() < 1s));
    BOOST_TEST(world.size() >= 3);
    BOOST_TEST(world.generation() >= 1);
  });
  BOOST_TEST(shrunk >= 2 * 40 * 3);
}

BOOST_AUTO_TEST_CASE(a_chunk_that_is_half_way_in_stops_landing_when_the_call_fails) {
  explore({.nodes = 3}, 10, [](testing::cluster& job) {
    job.run([&](node& home) {
      group world{home};
      std::vector<int> values(500'000, home.rank() == 0 ? 1 : 0);
      if (home.rank() == 2) {
        job.delay(0, 1, 50ms);
        job.at(job.elapsed() + 400ms, [&] { job.crash(2); });
      }
      while (thrown_by([&] { world.broadcast(values, 0); }) == "nothing was thrown") {
      }
      std::ranges::fill(values, 7);
      home.sleep(1min);
      BOOST_TEST(std::ranges::count(values, 7) == std::ssize(values));
    });
  });
}

BOOST_AUTO_TEST_CASE(a_rank_that_leaves_fails_only_the_calls_that_it_missed) {
  try_out({.nodes = 3}, 30, [](testing::cluster&, node& home) {
    group world{home};
    std::vector<int> all(900);
    world.gather(std::vector<int>(300, 7), all, 0);
    if (home.rank() == 2) {
      return;
    }
    BOOST_TEST(all == std::vector<int>(900, home.rank() == 0 ? 7 : 0));
    CHECK_THROWS("rank 2 (pid", world.barrier());
    CHECK_THROWS("has left the group", world.receive(all, 2));
    home.rank() == 0 ? world.send(all, 1) : world.receive(all, 0);
    BOOST_TEST(all.back() == 7);
  });
}

BOOST_AUTO_TEST_CASE(a_call_outlives_its_future_its_array_and_its_group) {
  try_out({.nodes = 2}, 10, [](testing::cluster&, node& home) {
    if (home.rank() == 0) {
      CHECK_THROWS("no answer within",
                   group{home}.allreduce_async(std::vector<int>(500, 1)).within(1ms).get());
    } else {
      group world{home};
      home.sleep(1s);
      check_that_it_works(world);
    }
    home.barrier();
  });
}

BOOST_AUTO_TEST_CASE(a_group_that_outlives_its_node_gives_errors) {
  explore({.nodes = 2}, 10, [](testing::cluster& job) {
    job.run([] {
      std::optional<group> world;
      {
        node home = node::join();
        check_that_it_works(world.emplace(home));
      }
      CHECK_THROWS("left the job", world->barrier());
      CHECK_THROWS("left the job", world->shrink());
    });
  });
}

BOOST_AUTO_TEST_CASE(a_deadlock_report_names_the_calls) {
  testing::cluster job{{.nodes = 2}};
  CHECK_THROWS("rank 1 waits for the others in its call 1, transfer of 1 int32 from rank 1 to rank 0",
               job.run([](node& home) { group{home}.send(std::vector{1}, 1 - home.rank()); }));
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::test
