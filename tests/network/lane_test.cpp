#include <troupe/runtime/links/address.hpp>

#include <netinet/in.h>
#include <sys/socket.h>
#include <tests/support/checks.hpp>
#include <tests/support/plain_actors.hpp>
#include <tests/support/real_job.hpp>
#include <tests/support/toy_job.hpp>

#include <bit>
#include <numeric>

namespace troupe::test {
namespace {

/// Runs `test` on rank 0 with a counter on rank 1, once for each lane.
void on_each_lane(const std::function<void(node&, const counter_actor&)>& test) {
  for (const auto& [lane, threads] : every_lane) {
    BOOST_TEST_CONTEXT("lane " << lane << " with " << threads << " threads") {
      const real_job job{2, parse_lane(lane), {}, threads};
      std::vector<node> nodes = job.join_all();
      offer<counter>(nodes[1]);
      BOOST_TEST(nodes[0].lane_to(1) == lane);
      test(nodes[0], spawn_on<counter>(nodes[0], 1, number(0)));
    }
  }
}

std::ptrdiff_t open_descriptors() {
  return std::distance(std::filesystem::directory_iterator{"/proc/self/fd"}, {});
}

/// Those of this process.
std::vector<int> sockets_connected_to(const node& listener) {
  const int port = std::stoi(port_of(job_view::of(listener).self().address()));
  std::vector<int> sockets;
  for (const auto& entry : std::filesystem::directory_iterator{"/proc/self/fd"}) {
    const int number = std::stoi(entry.path().filename());
    sockaddr_in peer{};
    socklen_t size = sizeof peer;
    if (getpeername(number, reinterpret_cast<sockaddr*>(&peer), &size) == 0 && peer.sin_family == AF_INET &&
        ntohs(peer.sin_port) == port) {
      sockets.push_back(number);
    }
  }
  return sockets;
}

BOOST_AUTO_TEST_SUITE(lane_test)

BOOST_AUTO_TEST_CASE(special_floats_arrive_intact) {
  const std::vector<float> specials{INFINITY, -INFINITY, std::bit_cast<float>(0x7FC1'2345U), -0.0F, 1e-40F};
  on_each_lane([&](node& home, const counter_actor& remote) {
    message<Echo> sent{{}, {array::copy_of(specials)}};
    sent.body.mutable_floats()->Add(specials.begin(), specials.end());
    const message<Echo> back = call(home, remote, sent);
    BOOST_TEST(same_bits(back.arrays.at(0), specials));
    BOOST_TEST(same_bits(std::span{back.body.floats().data(), specials.size()}, specials));
  });
}

BOOST_AUTO_TEST_CASE(arrays_of_awkward_sizes_cross_in_both_directions_at_once) {
  std::mt19937 random{1};
  message<Echo> sent;
  for (const std::size_t size : {0, 1, 65'535, 262'144, 0, 262'145, 5'000'003}) {
    std::vector<std::uint8_t> bytes(size);
    std::ranges::generate(bytes, [&] { return static_cast<std::uint8_t>(random()); });
    sent.arrays.emplace_back(std::move(bytes));
  }
  sent.arrays.push_back(array::zeros({element_type::bfloat16, {3, 1, 2}}));
  on_each_lane([&](node& home, const counter_actor& remote) {
    std::vector<future<message<Echo>>> echoes(20);  // More than a handle's backlog may hold.
    std::ranges::generate(echoes, [&] { return call_async(home, remote, sent); });
    for (auto& echo : echoes) {
      BOOST_TEST(
          std::ranges::equal(echo.get().arrays, sent.arrays, [](const array& left, const array& right) {
            return left.spec() == right.spec() && same_bits(left, right);
          }));
    }
  });
}

BOOST_AUTO_TEST_CASE(an_idle_link_ends_when_any_of_its_stripes_is_reset) {
  constexpr std::size_t stripes = 3;
  for (std::size_t victim = 0; victim < stripes; ++victim) {
    const real_job job{2, lane_choice::tcp, {}, stripes};
    std::vector<node> nodes = job.join_all();
    offer<counter>(nodes[1]);
    future<void> end = await_end_async(nodes[0], spawn_on<counter>(nodes[0], 1, number(0)));
    const std::vector<int> sockets = sockets_connected_to(nodes[0]);
    BOOST_TEST_REQUIRE(sockets.size() == stripes);
    const sockaddr nowhere{.sa_family = AF_UNSPEC};
    BOOST_TEST_REQUIRE(connect(sockets[victim], &nowhere, sizeof nowhere) == 0);
    const result<void> outcome = std::move(end).within(std::chrono::seconds{30}).get_result();
    BOOST_TEST((!outcome && outcome.failure().code() == errc::lost_peer));
  }
}

BOOST_AUTO_TEST_CASE(a_plain_caf_actor_requests_and_monitors_on_each_lane) {
  on_each_lane([&](node& home, const counter_actor& remote) {
    const message<Echo> echo{{}, {array{std::vector<float>(1'000'000, 3)}}};
    BOOST_TEST(same_bits(request_plainly(home, remote, echo).get().arrays.at(0), echo.arrays[0]));
    const promise<> down{home};
    home.actor_system().spawn([=](caf::event_based_actor* self) -> caf::behavior {
      self->set_down_handler([=](const caf::down_msg& news) { down.complete(from_caf(news.reason)); });
      self->monitor(remote);
      self->send(remote, text("boom"));
      return {[](caf::ok_atom) {}};
    });
    CHECK_THROWS("counter on rank 1 failed: boom", down.get_future().get());
  });
}

BOOST_AUTO_TEST_CASE(a_million_kept_arrays_exhaust_nothing) {
  on_each_lane([](node& home, const counter_actor& remote) {
    const std::ptrdiff_t before = open_descriptors();
    const message<Echo> sent{{}, std::vector<array>(1000, array{std::vector<std::int32_t>{7}})};
    std::vector<message<Echo>> kept(1000);
    std::ranges::generate(kept, [&] { return call(home, remote, sent); });
    BOOST_TEST(open_descriptors() == before);
    BOOST_TEST(kept.front().arrays.back().values<std::int32_t>()[0] == 7);
  });
}

BOOST_AUTO_TEST_CASE(a_body_that_is_too_large_fails_only_its_call) {
  on_each_lane([](node& home, const counter_actor& remote) {
    CHECK_THROWS("put bulk data in a few large arrays",
                 call(home, remote, text(std::string(65U << 20U, 'x'))));
    BOOST_TEST(add(home, remote, 1) == 1);
  });
}

BOOST_AUTO_TEST_CASE(many_threads_may_use_one_node) {
  on_each_lane([](node& home, const counter_actor& remote) {
    std::vector<future<void>> threads(4);
    std::ranges::generate(threads, [&] {
      return home.offload([&] {
        for (int i = 0; i < 500; ++i) {
          add(home, remote, 1);
        }
      });
    });
    when_all(std::move(threads)).get();
    BOOST_TEST(add(home, remote, 0) == 2000);
  });
}

BOOST_AUTO_TEST_CASE(a_node_can_leave_while_a_thread_that_spawned_on_it_lives) {
  node home = node::join();
  const counter_actor spawned = spawn<counter>(home);
  const future<void> end = await_end_async(home, spawned);
  std::thread{[leaving = std::move(home)] {}}.join();
  BOOST_TEST(end.ready());
}

BOOST_AUTO_TEST_CASE(what_outlives_its_node_gives_errors) {
  std::optional<training> run;
  future<void> pending;
  counter_actor handle;
  {
    node home = node::join();
    handle = spawn<counter>(home);
    pending = call_async(home, handle, message<Hang>{});
    run.emplace(start_toy(home, {.samples = 2, .batch = 1}));
    take_toy_step(*run->next());
  }
  CHECK_THROWS("left the job", pending.get());
  CHECK_THROWS("left the job", run->next());
}

BOOST_AUTO_TEST_CASE(training_gives_the_same_bits_on_each_lane) {
  const training_options options{
      .samples = 50, .batch = 13, .epochs = 3, .slices = 5, .optimizer = {.type = "adam"}};
  node alone = node::join();
  const std::vector<float> expected = train_toy(alone, options);
  for (const auto& [lane, threads] : every_lane) {
    const real_job job{3, parse_lane(lane), {}, threads};
    std::vector<node> nodes = job.join_all();
    for (const auto& weights : job.on_each_rank([&](int rank) { return train_toy(nodes[rank], options); })) {
      BOOST_TEST(same_bits(weights, expected));
    }
  }
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::test
