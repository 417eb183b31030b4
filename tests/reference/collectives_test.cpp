#include <troupe/actors/collectives/group.hpp>
#include <troupe/runtime/testing/boost_fixture.hpp>

#include <tests/support/checks.hpp>

#include <numeric>

namespace troupe::test {
namespace {

struct both_topologies : testing::boost_fixture {
  void with_workers(std::initializer_list<int> counts, const std::function<void(group&)>& work) {
    for (const topology shape : {topology::star, topology::peers}) {
      for (const int workers : counts) {
        explore({.nodes = workers}, 3, [&](testing::cluster& job) {
          job.run([&] {
            node home = node::join({.topology = shape});
            group world{home};
            BOOST_TEST(world.size() == workers);
            work(world);
          });
        });
      }
    }
  }
};

BOOST_FIXTURE_TEST_SUITE(collectives_test, both_topologies)

BOOST_AUTO_TEST_CASE(allreduce) {
  with_workers({1, 2, 3}, [](group& world) {
    std::vector<std::int32_t> values{1, 2, 3, 4, 5};
    world.allreduce(values, reduce_op::sum);
    const int n = world.size();
    BOOST_TEST(values == (std::vector{n, 2 * n, 3 * n, 4 * n, 5 * n}));
  });
}

BOOST_AUTO_TEST_CASE(broadcast) {
  with_workers({1, 2, 3}, [](group& world) {
    std::string text = world.rank() == 0 ? "hello" : "     ";
    world.broadcast(text, 0);
    BOOST_TEST(text == "hello");
  });
}

BOOST_AUTO_TEST_CASE(allgather) {
  with_workers({1, 2, 3}, [](group& world) {
    std::vector<std::int32_t> slots(world.size(), -1);
    slots[world.rank()] = world.rank();
    world.allgather(slots);
    std::vector<std::int32_t> ranks(world.size());
    std::iota(ranks.begin(), ranks.end(), 0);
    BOOST_TEST(slots == ranks);
  });
}

BOOST_AUTO_TEST_CASE(allgatherv) {
  with_workers({2}, [](group& world) {
    const std::string_view text = world.rank() == 0 ? "Federated" : " Learning!!!";
    const unequal_parts all = world.allgatherv(text);
    const std::span joined = all.values.values<char>();
    BOOST_TEST(std::string(joined.begin(), joined.end()) == "Federated Learning!!!");
    BOOST_TEST(all.offsets == (std::vector<std::int64_t>{0, 9, 21}));
  });
}

BOOST_AUTO_TEST_CASE(integer_sums_wrap_and_min_and_max_pass_nan_on) {
  with_workers({3}, [](group& world) {
    std::vector<std::int8_t> bytes{100};
    world.allreduce(bytes);
    BOOST_TEST(bytes[0] == 44);
    for (const reduce_op op : {reduce_op::min, reduce_op::max}) {
      std::vector<float> values(3, 1.0F);
      values[world.rank()] = NAN;
      world.allreduce(values, op);
      BOOST_TEST(std::ranges::all_of(values, [](float value) { return std::isnan(value); }));
    }
  });
}

BOOST_AUTO_TEST_CASE(an_integer_average_and_bitwise_floats_are_errors) {
  with_workers({1, 2}, [](group& world) {
    CHECK_THROWS("'average' is not defined for int32", world.allreduce(std::vector{1}, reduce_op::average));
    CHECK_THROWS("'xor' is not defined for float64", world.allreduce(std::vector{1.0}, reduce_op::bit_xor));
  });
}

BOOST_AUTO_TEST_CASE(halves_are_summed_in_float32) {
  with_workers({8}, [](group& world) {
    for (const std::size_t length : {1, 20'000}) {
      std::vector values(length, float16::from(30'000));
      world.allreduce(values, reduce_op::average);
      BOOST_TEST(same_bits(values, std::vector(length, float16::from(30'000))));
    }
  });
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::test
