#include <troupe/runtime/testing/boost_fixture.hpp>

#include <tests/support/checks.hpp>
#include <tests/support/service.hpp>

namespace troupe::test {
namespace {

using namespace std::chrono_literals;
using testing::cluster;

/// Without and with the shards' voting.
const std::array<std::optional<double>, 2> norms{std::nullopt, INFINITY};

const testing::random_faults jitter{.delays = 3, .freezes = 2, .until = 20ms, .longest = 4ms};

BOOST_FIXTURE_TEST_SUITE(consistency_test, testing::boost_fixture)

BOOST_AUTO_TEST_CASE(sync_makes_one_update_of_everyones_nth_push_and_goes_on_without_leavers) {
  explore({.nodes = 5, .faults = jitter}, 30, [](cluster& job) {
    with_service(job, 3, [&](node& home, parameter_client& client) {
      init_plain(client, {.clip_norm = norms.at(job.seed() % 2)});
      // Rank r makes r + 1 pushes of 6 (r + 1), so the averages are 12, 15 and 18.
      const std::array<float, 3> levels{-12, -27, -45};
      for (int step = 0; step <= home.rank(); ++step) {
        const round_trip made =
            client.push_pull({{"w", spread(6 * static_cast<float>(home.rank() + 1))}}, {"w"});
        BOOST_TEST(made.outcome.weight == 3 - step);
        BOOST_TEST(made.parameters.at(0).version == step + 1);
        BOOST_TEST(level(made.parameters.at(0)) == levels.at(step));
      }
      client.leave();
      CHECK_THROWS("it has left", client.push({}));
      BOOST_TEST(client.pull({"v"}).at(0).version == 0);
    });
  });
}

BOOST_AUTO_TEST_CASE(each_parameter_is_divided_by_the_weight_of_those_who_pushed_it) {
  with_service(2, 3, [](node& home, parameter_client& client) {
    init_plain(client);
    const std::vector twelves = spread(12);
    const round_trip made =
        home.rank() == 0 ? client.push_pull({{"v", twelves}, {"w", twelves}}, {"w", "v"}, {.weight = 3})
                         : client.push_pull({{"w", twelves}}, {"w", "v"}, {.weight = 5});
    BOOST_TEST(level(made.parameters.at(0)) == -3);
    BOOST_TEST(level(made.parameters.at(1)) == -4);
    const pulled weightless = client.push_pull({{"w", twelves}}, {"w"}, {.weight = 0}).parameters.at(0);
    BOOST_TEST(level(weightless) == -3);
    BOOST_TEST(weightless.version == 1);
  });
}

BOOST_AUTO_TEST_CASE(stale_lets_a_trainer_lead_by_its_lag_and_no_more) {
  explore({.nodes = 4, .faults = jitter}, 24, [](cluster& job) {
    const auto lag = static_cast<int>(job.seed() % 3);
    int furthest = 0;
    with_service(job, 2, [&](node& home, parameter_client& client) {
      init_plain(client, {.consistency = consistency::stale(lag), .clip_norm = norms.at(job.seed() % 2)});
      const std::array<std::string, 2> names{"w",
                                             "v"};  // Each trainer's pushes count in a parameter of its own.
      for (int made = 1; made <= 8; ++made) {
        home.sleep(home.rank() * 100ms);
        const auto seen = client
                              .push_pull({{names.at(home.rank()), spread(1)}},
                                         {names.at(home.rank()), names.at(1 - home.rank())})
                              .parameters;
        BOOST_TEST(level(seen.at(0)) == static_cast<float>(-made));
        BOOST_TEST(std::ranges::max(seen.at(1).values.values<float>()) <= static_cast<float>(lag - made));
        furthest = std::max(furthest, made - static_cast<int>(seen.at(1).version));
      }
    });
    BOOST_TEST(furthest == lag);
  });
}

BOOST_AUTO_TEST_CASE(async_waits_for_nobody_and_loses_no_push) {
  explore({.nodes = 5, .faults = jitter}, 20, [](cluster& job) {
    int finished = 0;
    with_service(job, 3, [&](node& home, parameter_client& client) {
      init_plain(client, {.consistency = consistency::async(), .clip_norm = norms.at(job.seed() % 2)});
      if (home.rank() == 2) {
        home.sleep(1s);
        BOOST_TEST(finished == 2);
      }
      std::vector<future<push_outcome>> pushes(10);
      std::ranges::generate(pushes, [&] { return client.push_async({{"w", spread(1)}}); });
      const std::vector outcomes = when_all(std::move(pushes)).get();
      BOOST_TEST(outcomes.back().weight == 1);
      if (++finished == 3) {
        const pulled all = client.pull({"w"}).at(0);
        BOOST_TEST(level(all) == -30);
        BOOST_TEST(all.version == 30);
      }
    });
  });
}

BOOST_AUTO_TEST_CASE(a_retried_push_counts_once) {
  explore({.nodes = 5}, 12, [](cluster& job) {
    const consistency mode = consistency::parse(std::array{"sync", "stale:1", "async"}.at(job.seed() % 3));
    with_service(job, 2, [&](node& home, parameter_client& client) {
      init_plain(client, {.consistency = mode, .clip_norm = norms.at(job.seed() % 2)});
      const std::vector<gradient> none;
      const std::vector ones = spread(1);
      if (home.rank() == 1) {
        client.push(none);
        client.push(none);
        return;
      }
      job.freeze(3, 5s);  // One shard has the push, and another not yet.
      CHECK_THROWS("pushing to the shard on rank", client.push_async({{"w", ones}}).within(1s).get());
      for (int retry = 0; retry < 2; ++retry) {
        const round_trip again = client.push_pull({{"w", ones}}, {"w"}, {.id = client.last_push()});
        BOOST_TEST(again.outcome.weight == (mode.is_sync() ? 2 : 1));
        BOOST_TEST(level(again.parameters.at(0)) == -1);
      }
      BOOST_TEST(level(client.push_pull({{"w", ones}}, {"w"}, {.id = 7}).parameters.at(0)) == -2);
      CHECK_THROWS("push 5 is below 7, and repeats none", client.push({{"w", ones}}, {.id = 5}));
    });
  });
}

BOOST_AUTO_TEST_CASE(a_trainer_that_dies_at_any_moment_hangs_nobody) {
  explore({.nodes = 5}, 120, [](cluster& job) {
    const consistency mode = consistency::parse(std::array{"sync", "stale:1", "async"}.at(job.seed() % 3));
    int finished = 0;
    with_service(job, 3, [&](node& home, parameter_client& client) {
      init_plain(client, {.consistency = mode, .clip_norm = norms.at(job.seed() % 2)});
      if (home.rank() == 1) {
        job.at(job.elapsed() + (job.seed() * 20us), [&job] { job.crash(1); });
      }
      for (int step = 0; step < 12; ++step) {
        client.push({{home.rank() == 1 ? "v" : "w", spread(1)}});
      }
      finished += home.rank() == 1 ? 0 : 1;
    });
    BOOST_TEST(finished == 2);
  });
}

BOOST_AUTO_TEST_CASE(a_trainer_can_come_back) {
  for (const consistency& mode : {consistency::async(), consistency::stale(1), consistency::sync()}) {
    cluster{{}}.run([&](node& home) {
      serve_parameters_async(home);
      {
        parameter_client first{home};
        init_plain(first, {.consistency = mode});
        first.push({{"w", spread(1)}});
      }
      parameter_client second{home};
      BOOST_TEST(second.last_push() == 1);
      BOOST_TEST(level(second.push_pull({{"w", spread(1)}}, {"w"}).parameters.at(0)) == -2);
    });
  }
}

BOOST_AUTO_TEST_CASE(a_trainer_that_ends_with_pushes_under_way_hangs_nobody) {
  explore({.nodes = 4}, 24, [](cluster& job) {
    const consistency mode = consistency::parse(std::array{"sync", "stale:1", "async"}.at(job.seed() % 3));
    with_service(job, 2, [&](node& home, parameter_client& client) {
      init_plain(client, {.consistency = mode, .clip_norm = INFINITY});
      std::ignore = client.pull({"w"});
      for (int step = 0; step < 5 && home.rank() == 1; ++step) {
        std::ignore = client.push_async({{"v", spread(1)}});
      }
      for (int step = 1; step <= 8 && home.rank() == 0; ++step) {
        BOOST_TEST(client.push_pull({{"w", spread(1)}}, {"w"}).parameters.at(0).version == step);
      }
    });
  });
}

BOOST_AUTO_TEST_CASE(a_trainer_that_dies_before_it_comes_is_not_waited_for) {
  explore({.nodes = 3}, 8, [](cluster& job) {
    job.run([&](node& home) {
      if (home.rank() == 2) {
        serve_parameters(home);
        return;
      }
      home.sleep(job.seed() % 2 == static_cast<unsigned>(home.rank()) ? 1s : 10ms);
      if (home.rank() == 1) {
        job.crash(1);
      }
      parameter_client client{home,
                              {.ranks = {2}, .trainers = job.seed() > 4 ? std::optional{2} : std::nullopt}};
      init_plain(client);
      BOOST_TEST(client.push({{"w", spread(1)}}).weight == 1);
    });
    BOOST_CHECK(job.elapsed() < 10s);
  });
}

BOOST_AUTO_TEST_CASE(a_client_that_miscounts_the_trainers_uses_up_no_number) {
  for (const bool before_init : {true, false}) {
    cluster{{}}.run([&](node& home) {
      serve_parameters_async(home);
      parameter_client first{home, {.trainer = 0, .trainers = 2}};
      const auto miscount = [&] { parameter_client{home, {.trainer = 1, .trainers = 3}}; };
      if (before_init) {
        miscount();
      }
      init_plain(first);
      CHECK_THROWS("the service has 2 trainers, and this client counts 3", miscount());
      parameter_client second{home, {.trainer = 1, .trainers = 2}};
      auto pushed = first.push_async({{"w", spread(1)}});
      BOOST_TEST(second.push({{"w", spread(1)}}).weight == 2);
    });
  }
}

BOOST_AUTO_TEST_CASE(a_number_is_free_as_soon_as_its_client_has_left) {
  cluster{{}}.run([](node& home) {
    serve_parameters_async(home);
    std::optional<parameter_client> first{home};
    init_plain(*first, {.consistency = consistency::async()});
    first->leave();
    parameter_client second{home};
    first.reset();
    BOOST_TEST(level(second.push_pull({{"w", spread(1)}}, {"w"}).parameters.at(0)) == -1);
  });
}

BOOST_AUTO_TEST_CASE(with_one_copy_a_lost_shard_fails_the_calls_at_once) {
  explore({.nodes = 3}, 10, [](cluster& job) {
    with_service(job, 1, [&](node&, parameter_client& client) {
      init_plain(client, {.clip_norm = norms.at(job.seed() % 2), .copies = 1});
      future<push_outcome> pushed = client.push_async({{"w", spread(1)}});
      job.crash(2);
      CHECK_THROWS("rank 2", pushed.get());
      CHECK_THROWS("rank 2", client.pull({"w"}));
    });
  });
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::test
