// Plain CAF actors and Troupe's, across nodes.

#include <troupe/runtime/plain_caf.hpp>
#include <troupe/runtime/testing/boost_fixture.hpp>

#include <tests/support/checks.hpp>
#include <tests/support/plain_actors.hpp>

namespace troupe::test {
namespace {

using namespace std::chrono_literals;
using testing::cluster;

constexpr int plain_seeds = 15;

struct point {
  std::int32_t x = 0;
  std::int32_t y = 0;
};

template <class Inspector>
typename Inspector::result_type inspect(Inspector& visit, point& value) {
  return visit(caf::meta::type_name("point"), value.x, value.y);
}

/// A plain actor on rank 1 adds up a point or doubles a number. `test` runs on rank 0.
void with_plain_server(cluster& job, bool knows_points,
                       const std::function<void(node&, const caf::actor&)>& test) {
  job.run([&](node& home) {
    if (home.rank() == 0 || knows_points) {
      add_message_type<point>(home, "point");
    }
    if (home.rank() == 1) {
      const caf::actor server = home.actor_system().spawn([]() -> caf::behavior {
        return {[](const point& given) { return static_cast<double>(given.x + given.y); },
                [](double given) { return given * 2; },
                [](const message<Number>& given) { return number(-given.body.value()); }};
      });
      give_name(home, caf::actor_cast<counter_actor>(server), "server");
    } else {
      test(home, caf::actor_cast<caf::actor>(find<counter_actor>(home, "server")));
    }
    home.barrier();
  });
}

template <class Request>
double ask(node& home, const caf::actor& server, const Request& request) {
  const promise<double> reply{home};
  home.actor_system().spawn([=](caf::event_based_actor* self) {
    self->request(server, caf::infinite, request)
        .then([=](double value) { reply.complete(value); },
              [=](const caf::error& failure) { reply.complete(from_caf(failure)); });
  });
  return reply.get_future().get();
}

BOOST_FIXTURE_TEST_SUITE(plain_caf_test, testing::boost_fixture)

BOOST_AUTO_TEST_CASE(a_plain_request_gets_a_reply_with_arrays_or_the_error) {
  explore({.nodes = 2}, plain_seeds, [](cluster& job) {
    from_rank_0(job, [](node& home) {
      const counter_actor remote = spawn_on<counter>(home, 1, number(40));
      give_name(home, remote, "counter");
      BOOST_TEST(request_plainly(home, remote, number(1)).get().body.value() == 41);
      BOOST_TEST(request_plainly(home, find<counter_actor>(home, "counter"), number(1)).get().body.value() ==
                 42);
      const message<Echo> echo{{}, {array{std::vector<float>(100'000, 3)}}};
      BOOST_TEST(same_bits(request_plainly(home, remote, echo).get().arrays.at(0), echo.arrays[0]));
      CHECK_THROWS("a negative number", request_plainly(home, remote, number(-1)).get());
      stop(home, remote);
      CHECK_THROWS("has ended", request_plainly(home, remote, number(1)).get());
    });
  });
}

BOOST_AUTO_TEST_CASE(a_plain_request_fails_when_its_node_is_lost_or_its_time_is_up) {
  explore({.nodes = 2}, plain_seeds, [](cluster& job) {
    from_rank_0(job, [&](node& home) {
      const counter_actor remote = spawn_on<counter>(home, 1, number(0));
      std::vector<error> failures;
      home.actor_system().spawn([&](caf::event_based_actor* self) {
        for (const caf::duration& limit : {caf::duration{caf::infinite}, caf::duration{2s}}) {
          self->request(remote, limit, message<Hang>{})
              .then([] {}, [&](const caf::error& failure) { failures.push_back(from_caf(failure)); });
        }
      });
      home.sleep(3s);
      job.crash(1);
      home.sleep(1s);
      BOOST_TEST_REQUIRE(failures.size() == 2U);
      BOOST_TEST((failures[0].code() == errc::timed_out));
      BOOST_TEST((failures[1].code() == errc::lost_peer));
    });
  });
}

BOOST_AUTO_TEST_CASE(monitors_and_links_hear_once_of_a_failure_or_a_lost_node) {
  explore({.nodes = 3}, plain_seeds, [](cluster& job) {
    from_rank_0(job, [&](node& home) {
      for (const tie how : {tie::monitor, tie::link}) {
        const counter_actor failing = spawn_on<counter>(home, 1, number(0));
        const auto news = watch_plainly(home, failing, how);
        send(home, failing, text("boom"));
        home.sleep(1s);
        BOOST_TEST(*news == std::vector<std::string>{"counter on rank 1 failed: boom"},
                   boost::test_tools::per_element());
      }
      const counter_actor lost = spawn_on<counter>(home, 2, number(0));
      const std::array watchers{watch_plainly(home, lost, tie::monitor),
                                watch_plainly(home, lost, tie::link)};
      job.crash(2);
      home.sleep(1s);
      for (const auto& news : watchers) {
        BOOST_TEST_REQUIRE(news->size() == 1U);
        CHECK_CONTAINS(news->front(), "rank 2");
      }
    });
  });
}

BOOST_AUTO_TEST_CASE(a_plain_actor_that_fails_takes_the_actor_that_it_is_linked_to) {
  explore({.nodes = 2}, plain_seeds, [](cluster& job) {
    from_rank_0(job, [&](node& home) {
      const counter_actor remote = spawn_on<counter>(home, 1, number(0));
      home.actor_system().spawn([&](caf::event_based_actor* self) -> caf::behavior {
        self->link_to(remote);
        self->delayed_send(self, std::chrono::seconds{job.seed() % 2}, caf::ok_atom::value);
        return {[self](caf::ok_atom) { self->quit(reject({errc::exception, "its partner gave up"})); }};
      });
      CHECK_THROWS("its partner gave up", await_end(home, remote));
    });
  });
}

BOOST_AUTO_TEST_CASE(a_plain_actor_takes_calls_and_cafs_own_messages_from_another_node) {
  explore({.nodes = 2}, plain_seeds, [](cluster& job) {
    with_plain_server(job, true, [](node& home, const caf::actor& server) {
      BOOST_TEST(ask(home, server, point{1, 2}) == 3);
      BOOST_TEST(ask(home, server, 0.75) == 1.5);
      BOOST_TEST(add(home, caf::actor_cast<counter_actor>(server), 5) == -5);
      stop(home, caf::actor_cast<counter_actor>(server));
    });
  });
}

BOOST_AUTO_TEST_CASE(a_call_that_a_plain_actor_has_delegated_fails_with_its_handler) {
  explore({.nodes = 2}, plain_seeds, [](cluster& job) {
    from_rank_0(job, [&](node& home) {
      const counter_actor real = spawn_on<counter>(home, static_cast<int>(job.seed() % 2), number(0));
      const caf::actor front =
          home.actor_system().spawn([real](caf::event_based_actor* self) -> caf::behavior {
            return {[=](const message<Text>& cause) { return self->delegate(real, cause); }};
          });
      CHECK_THROWS("boom", call(home, caf::actor_cast<counter_actor>(front), text("boom")));
    });
  });
}

BOOST_AUTO_TEST_CASE(what_caf_would_drop_or_change_is_an_error) {
  cluster job{{.nodes = 2}};
  with_plain_server(job, false, [](node& home, const caf::actor& server) {
    CHECK_THROWS("may lack an add_message_type", ask(home, server, point{1, 2}));
    CHECK_THROWS("would change the number", ask(home, server, std::numeric_limits<double>::infinity()));
    CHECK_THROWS("would change the number",
                 ask(home, server, std::numeric_limits<double>::max()));  // The reply.
    CHECK_THROWS("cannot travel", ask(home, server, std::vector<float>{}));
    BOOST_TEST(ask(home, server, 1.0) == 2);
  });
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::test
