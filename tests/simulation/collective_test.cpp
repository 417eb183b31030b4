// Collectives when all goes well. collective_fault_test.cpp has the rest.

#include <troupe/runtime/testing/boost_fixture.hpp>

#include <tests/support/checks.hpp>
#include <tests/support/conformance.hpp>
#include <tests/support/counter.hpp>

namespace troupe::test {
namespace {

constexpr std::array<std::int64_t, 5> awkward_lengths{0, 1, 3, 17, 333};

/// `hosts` has a letter for each rank.
void conform(testing::cluster& job, const node_options& options, std::string_view hosts) {
  job.run([&] {
    node home = node::join(options);
    collective_tuning tuning = tiny_chunks;
    tuning.host = static_cast<unsigned char>(hosts[home.rank()]);
    set_tuning(home, tuning);
    group world{home};
    check_every_call(home, world, awkward_lengths);
    check_every_reduction(home, world, 3);
    check_every_reduction(home, world, 201);
  });
}

/// Averages its value with the other ranks' when it is asked to.
struct averager {
  using interface = actor<takes<Number, Number>>;

  averager(actor_context& context, group joined) : self{context}, members{std::move(joined)} {}

  interface::behavior_type make_behavior() {
    return {[this](const message<Number>& given) {
      CHECK_THROWS("a blocking call inside an actor", members.barrier());
      const array values{std::vector(10'000, static_cast<double>(given.body.value()))};
      members.allreduce_async(values, reduce_op::average).then(self, [values, call = deferred<Number>{self}] {
        call.reply(number(std::llround(values.values<double>().back())));
      });
      return later<Number>;
    }};
  }

  actor_context& self;
  group members;
};

BOOST_FIXTURE_TEST_SUITE(collective_test, testing::boost_fixture)

BOOST_AUTO_TEST_CASE(peers_conform_however_they_share_hosts) {
  for (const std::string_view hosts :
       {"a", "aa", "ab", "abc", "aabb", "aaaaa", "aaabbb", "aabbccc", "ababaaaab"}) {
    BOOST_TEST_CONTEXT("hosts " << hosts) {
      explore({.nodes = static_cast<int>(hosts.size())}, 1,
              [&](testing::cluster& job) { conform(job, {}, hosts); });
    }
  }
}

BOOST_AUTO_TEST_CASE(a_star_conforms) {
  for (const std::string_view hosts : {"a", "ab", "aabbc"}) {
    explore({.nodes = static_cast<int>(hosts.size())}, 1,
            [&](testing::cluster& job) { conform(job, {.topology = topology::star}, hosts); });
  }
}

BOOST_AUTO_TEST_CASE(the_tcp_lane_conforms_under_delays) {
  for (const topology shape : {topology::peers, topology::star}) {
    explore(
        {.nodes = 3, .faults = {.delays = 3, .partitions = 1, .freezes = 2}}, 1,
        [&](testing::cluster& job) { conform(job, {.lane = lane_choice::tcp, .topology = shape}, "aab"); });
  }
}

BOOST_AUTO_TEST_CASE(chunks_larger_than_a_socket_buffer_wait_for_room) {
  explore({.nodes = 3}, 3, [](testing::cluster& job) {
    job.run([](node& home) {
      group world{home};
      std::vector<std::int32_t> values(1'500'000, home.rank() + 1);
      world.allreduce(values);
      BOOST_TEST(same_bits(values, std::vector<std::int32_t>(values.size(), 6)));
    });
  });
}

BOOST_AUTO_TEST_CASE(subgroups_overlap_and_have_ranks_of_their_own) {
  explore({.nodes = 4}, 20, [](testing::cluster& job) {
    job.run([](node& home) {
      group world{home};
      group pair{home, {.ranks = home.rank() % 2 == 0 ? std::vector{2, 0} : std::vector{3, 1}}};
      BOOST_TEST(pair.rank() == (home.rank() < 2 ? 1 : 0));
      const array total{std::vector{home.rank()}};
      future<void> summed = world.allreduce_async(total);
      std::vector<int> ranks(2);
      pair.allgather(std::vector{home.rank()}, ranks);
      summed.get();
      BOOST_TEST(ranks == pair.members());
      BOOST_TEST(total.values<int>()[0] == 6);
    });
  });
}

BOOST_AUTO_TEST_CASE(names_tell_apart_groups_that_form_at_once) {
  explore({.nodes = 2}, 10, [](testing::cluster& job) {
    job.run([](node& home) {
      const bool swapped = home.rank() == 1;
      future<group> first = group::form_async(home, {.name = swapped ? "b" : "a"});
      future<group> second = group::form_async(home, {.name = swapped ? "a" : "b"});
      std::vector<group> groups;
      groups.push_back((swapped ? second : first).get());
      groups.push_back((swapped ? first : second).get());
      future<void> waited = groups[0].barrier_async();
      std::vector values{1};
      groups[1].allreduce(values);
      waited.get();
      BOOST_TEST(values[0] == 2);
    });
  });
}

BOOST_AUTO_TEST_CASE(actors_take_part) {
  explore({.nodes = 3}, 10, [](testing::cluster& job) {
    job.run([](node& home) {
      const auto mean = spawn<averager>(home, group{home});
      BOOST_TEST(call(home, mean, number(std::int64_t{10} * home.rank())).body.value() == 10);
    });
  });
}

BOOST_AUTO_TEST_CASE(a_part_may_lie_inside_its_whole) {
  explore({.nodes = 3}, 3, [](testing::cluster& job) {
    job.run([](node& home) {
      set_tuning(home, tiny_chunks);
      group world{home};
      std::vector<int> whole(300, home.rank() + 1);
      const std::span part = std::span{whole}.subspan(std::size_t{100} * home.rank(), 100);
      world.reduce_scatter(whole, part);
      world.allgather(part, whole);
      BOOST_TEST(whole == std::vector<int>(300, 6));

      const auto every_other = [&](std::int64_t first, std::int64_t count) {
        return array_view{&whole[2 * first], {element_type::int32, {count}}, {.strides = {8}}};
      };
      world.reduce_scatter(every_other(0, 150), every_other(50L * home.rank(), 50));
      world.allgather(every_other(50L * home.rank(), 50), every_other(0, 150));
      BOOST_TEST(values_of<int>(every_other(0, 150)) == std::vector<int>(150, 18));
    });
  });
}

BOOST_AUTO_TEST_CASE(a_node_of_a_star_has_no_link_to_the_others) {
  explore({.nodes = 2}, 3, [](testing::cluster& job) {
    job.run([] {
      node home = node::join({.topology = topology::star});
      BOOST_TEST(home.members() == std::vector{home.rank()});
      CHECK_THROWS("a node of a star links only to the head", home.lane_to(1 - home.rank()));
      home.barrier();
    });
  });
}

BOOST_AUTO_TEST_CASE(a_seed_replays_the_parcels) {
  const auto hash = [](float value) {
    testing::cluster job{{.nodes = 3, .seed = 7}};
    job.run([&](node& home) { group{home}.allreduce(std::vector{value}); });
    return job.trace_hash();
  };
  BOOST_TEST(hash(1) == hash(1));
  BOOST_TEST(hash(1) != hash(2));
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::test
