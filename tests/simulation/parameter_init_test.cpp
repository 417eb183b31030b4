#include <troupe/runtime/testing/boost_fixture.hpp>

#include <tests/support/checks.hpp>
#include <tests/support/service.hpp>

namespace troupe::test {
namespace {

using namespace std::chrono_literals;
using testing::cluster;

BOOST_FIXTURE_TEST_SUITE(parameter_init_test, testing::boost_fixture)

BOOST_AUTO_TEST_CASE(one_client_is_elected_and_the_others_wait_for_it) {
  explore({.nodes = 6}, 20, [](cluster& job) {
    std::vector<int> elected;
    bool finishing = false;
    with_service(job, 3, [&](node& home, parameter_client& client) {
      if (client.begin_init()) {
        elected.push_back(home.rank());
        client.init("w", spread(static_cast<float>(home.rank())));
        home.sleep(1s);
        finishing = true;
        client.finish_init();
      }
      BOOST_TEST(finishing);
      BOOST_TEST(level(client.pull({"w"}).at(0)) == static_cast<float>(elected.at(0)));
      BOOST_TEST(!client.begin_init());
    });
    BOOST_TEST(elected.size() == 1U);
  });
}

BOOST_AUTO_TEST_CASE(when_the_elected_dies_the_next_starts_afresh_and_no_shard_shows_half) {
  std::map<int, int> outcomes;
  explore({.nodes = 5}, 150, [&](cluster& job) {
    int elections = 0;
    with_service(job, 2, [&](node& home, parameter_client& client) {
      if (client.begin_init()) {
        const auto own = static_cast<float>(++elections);
        client.init("w", spread(own));
        if (elections == 1) {
          client.init("only_the_first_has_this", spread(own));
          job.at(job.elapsed() + (job.seed() * 15us), [&job, rank = home.rank()] { job.crash(rank); });
        }
        client.finish_init();
        home.sleep(own == 1 ? 1s : 0s);
      }
      BOOST_TEST(level(client.pull({"w"}).at(0)) == static_cast<float>(elections));
      BOOST_TEST(static_cast<bool>(client.pull_async({"only_the_first_has_this"}).get_result()) ==
                 (elections == 1));
      client.push({{"w", spread(1)}});  // The dead one is not waited for.
    });
    ++outcomes[elections];
  });
  BOOST_TEST((outcomes[1] > 0 && outcomes[2] > 0));
}

BOOST_AUTO_TEST_CASE(a_selector_decides_who_may) {
  explore({.nodes = 3}, 10, [](cluster& job) {
    job.run([](node& home) {
      future<void> deserted = serve_parameters_async(home);
      {
        parameter_client client{home, {.selector = [&] { return home.rank() == 2; }}};
        const bool elected = client.begin_init();
        BOOST_TEST(elected == (home.rank() == 2));
        if (elected) {
          client.init("w", spread(5));
          client.finish_init();
        }
        BOOST_TEST(level(client.pull({"w"}).at(0)) == 5);
      }
      deserted.get();
    });
  });
}

BOOST_AUTO_TEST_CASE(before_the_end_a_pull_waits_and_a_push_fails_and_afterwards_init_does) {
  with_service(1, 2, [](node&, parameter_client& client) {
    CHECK_THROWS("begin_init has returned true", client.init("w", spread(1)));
    BOOST_TEST_REQUIRE(client.begin_init());
    client.init("w", spread(1));
    CHECK_THROWS("not initialised yet", client.push({{"w", spread(1)}}));
    CHECK_THROWS("waiting for the parameters to be initialised", client.pull_async({"w"}).within(1s).get());
    future<std::vector<pulled>> early = client.pull_async({"w"});
    CHECK_THROWS("no device fits", client.finish_init({.shard_device = "gpu"}));
    client.finish_init();
    BOOST_TEST(level(early.get().at(0)) == 1);
    CHECK_THROWS("initialised already", client.init("v", spread(1)));
    CHECK_THROWS("initialised already", client.finish_init());
  });
}

BOOST_AUTO_TEST_CASE(bad_definitions_are_named_and_leave_the_rest) {
  with_service(1, 1, [](node&, parameter_client& client) {
    BOOST_TEST_REQUIRE(client.begin_init());
    client.init("w", spread(1));
    CHECK_THROWS("two parameters are named 'w'", client.init({.name = "w", .width = 1}));
    CHECK_THROWS("cannot name a parameter", client.init("\xff", spread(1)));
    CHECK_THROWS("take no optimizer", client.init("n", std::vector{1}, optimizer_options{}));
    CHECK_THROWS(
        "the optimizer of 'v': adam has no setting 'beta3'; did you mean 'beta1'",
        client.init("v", spread(1), optimizer_options{.type = "adam", .settings = {{"beta3", 0.5}}}));
    CHECK_THROWS("needs a 'period'",
                 client.init("v", spread(1), optimizer_options{.schedule = rate_schedule::cosine}));
    CHECK_THROWS("the width of table 't'", client.init({.name = "t"}));
    CHECK_THROWS("'clip_norm' must be above 0", client.finish_init({.clip_norm = 0}));
    client.finish_init();
    CHECK_THROWS("unknown parameter 'v'", client.pull({"w", "v"}));
  });
}

BOOST_AUTO_TEST_CASE(names_that_a_checkpoint_could_not_keep_are_refused) {
  with_service(1, 1, [](node&, parameter_client& client) {
    BOOST_REQUIRE(client.begin_init());
    CHECK_THROWS("without NUL", client.init(std::string{"a\0b", 3}, spread(0)));
    client.init("t.keys", spread(0));
    client.init({.name = "t", .width = 1});
    CHECK_THROWS("the name 't.keys' is needed", client.finish_init());
  });
}

BOOST_AUTO_TEST_CASE(clients_that_disagree_about_the_service_are_told) {
  cluster{{.nodes = 3}}.run([](node& home) {
    serve_parameters_async(home);
    CHECK_THROWS("serves parameters already", serve_parameters_async(home).get());
    if (home.rank() == 0) {
      parameter_client first{home, {.trainers = 2}};
      init_plain(first);
      const auto pull = [&](const client_options& options) {
        return parameter_client{home, options}.pull({"w"});
      };
      CHECK_THROWS("another client is trainer 0 already", pull({.trainers = 2}));
      CHECK_THROWS("would be trainer 2 of 2", pull({.trainer = 2, .trainers = 2}));
      CHECK_THROWS("has 3 shards, and this client lists 2", pull({.ranks = {0, 1}, .pull_only = true}));
      CHECK_THROWS("in the same order", pull({.ranks = {0, 2, 1}, .pull_only = true}));
      CHECK_THROWS("listed twice", pull({.ranks = {0, 1, 1}, .pull_only = true}));
      CHECK_THROWS("rank 7 is not in this job", pull({.ranks = {7}, .pull_only = true}));
      CHECK_THROWS("has 2 trainers, and this client counts 3", pull({.trainer = 1}));
      CHECK_THROWS("'pull_only'", parameter_client(home, {.pull_only = true}).push({}));
      BOOST_TEST(level(pull({.pull_only = true}).at(0)) == 0);
    }
    home.barrier();
  });
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::test
