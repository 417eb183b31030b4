#include <tests/support/checks.hpp>
#include <tests/support/conformance.hpp>
#include <tests/support/real_job.hpp>

#include <fstream>
#include <thread>

namespace troupe::test {
namespace {

using namespace std::chrono_literals;

/// Runs the suite with the usual thresholds and with tiny ones, and checks that no rank throws.
void check_conformance(const real_job& job, const std::function<node_options(int rank)>& options_for) {
  const auto failures = job.on_each_rank([&](int rank) {
    return thrown_by([&] {
      node home = start_node(make_os_environment(), job.settings_for(rank), options_for(rank));
      group usual{home};
      check_every_call(home, usual, std::array<std::int64_t, 3>{2, 4097, 70'001});
      set_tuning(home, tiny_chunks);
      group tiny{home};
      check_every_call(home, tiny, std::array<std::int64_t, 4>{0, 1, 17, 333});
      check_every_reduction(home, tiny, 3);
      check_every_reduction(home, tiny, 201);
    });
  });
  for (const std::string& failure : failures) {
    BOOST_TEST(failure == "nothing was thrown");
  }
}

/// One of the sizes in /proc/self/status, in bytes.
std::int64_t memory_figure(const std::string& name) {
  std::ifstream status{"/proc/self/status"};
  for (std::string word; status >> word && word != name + ":";) {
  }
  std::int64_t kibibytes = 0;
  status >> kibibytes;
  return kibibytes << 10;
}

BOOST_AUTO_TEST_SUITE(group_test)

BOOST_AUTO_TEST_CASE(every_lane_and_topology_conforms) {
  for (const auto& [lane, threads] : every_lane) {
    for (const topology shape : {topology::peers, topology::star}) {
      BOOST_TEST_CONTEXT("lane " << lane << ", threads " << threads
                                 << (shape == topology::star ? " in a star" : "")) {
        check_conformance(real_job{3, parse_lane(lane), {}, threads},
                          [&](int) { return node_options{.topology = shape}; });
      }
    }
  }
}

BOOST_AUTO_TEST_CASE(a_job_of_one_conforms_in_either_topology) {
  for (const topology shape : {topology::peers, topology::star}) {
    node home = node::join({.topology = shape});
    group world{home};
    BOOST_CHECK_NO_THROW(check_every_call(home, world, std::array<std::int64_t, 2>{1, 70'001}));
  }
}

BOOST_AUTO_TEST_CASE(ranks_that_share_memory_conform_beside_ranks_that_do_not) {
  check_conformance(real_job{5}, [](int rank) {
    return node_options{.lane = rank < 2 ? lane_choice::tcp : lane_choice::automatic};
  });
}

BOOST_AUTO_TEST_CASE(a_buffer_over_2_gib_needs_little_scratch) {
  constexpr std::int64_t block = 1'000'003;
  constexpr std::int64_t blocks = 2150;
  std::array buffers{array::allocate({element_type::uint8, {blocks * block}}),
                     array::allocate({element_type::uint8, {blocks * block}})};
  for (const lane_choice lane : {lane_choice::shm, lane_choice::tcp}) {
    for (std::int64_t index = 0; index < blocks; ++index) {
      std::memset(buffers[0].writable().writable_data() + (index * block), static_cast<int>(index % 100),
                  block);
      std::memset(buffers[1].writable().writable_data() + (index * block), 7, block);
    }
    const real_job job{2, lane};
    std::vector<node> nodes = job.join_all();
    std::ofstream{"/proc/self/clear_refs"} << "5";  // Resets the peak.
    const std::int64_t before = memory_figure("VmRSS");
    std::ignore = job.on_each_rank([&](int rank) {
      group{nodes[rank]}.allreduce(buffers.at(rank).writable());
      return rank;
    });
#ifndef __SANITIZE_ADDRESS__  // It holds freed memory back.
    BOOST_TEST(memory_figure("VmHWM") - before < 2 * (64 << 20));
#endif
    std::ignore = before;
    std::int64_t wrong = 0;
    std::vector<std::uint8_t> expected(block);
    for (std::int64_t index = 0; index < blocks; ++index) {
      std::memset(expected.data(), static_cast<int>(index % 100) + 7, block);
      wrong += same_bits(buffers[0].part(index * block, block), expected) ? 0 : 1;
    }
    BOOST_TEST(wrong == 0);
    BOOST_TEST(same_bits(buffers[0], buffers[1]));
  }
}

BOOST_AUTO_TEST_CASE(a_frozen_reader_does_not_trust_memory_that_its_lender_has_taken_back) {
  const real_job job{2};
  std::vector<node> nodes = job.join_all();
  std::vector<group> groups =
      job.on_each_rank([&](int rank) { return group{nodes[rank], {.timeout = rank == 0 ? 2s : 1h}}; });
  const array lent = groups[0].allocate({element_type::int32, {10'000}});
  std::promise<future<void>> frozen;
  std::promise<void> thaw;
  std::jthread freezer{[&] {
    const node_lock locked{nodes[1]};
    frozen.set_value(groups[1].receive_async(array::zeros(lent.spec()), 0));
    thaw.get_future().wait();
  }};
  future<void> received = frozen.get_future().get();
  CHECK_THROWS("rank 1 does not answer", groups[0].send(lent, 1));
  std::ranges::fill(lent.writable().values<std::int32_t>(), -1);
  thaw.set_value();
  CHECK_THROWS("rank 1 does not answer", received.get());
}

BOOST_AUTO_TEST_CASE(a_frozen_owner_cannot_write_to_memory_that_its_lender_has_taken_back) {
  const real_job job{2};
  std::vector<node> nodes = job.join_all();
  std::vector<group> groups =
      job.on_each_rank([&](int rank) { return group{nodes[rank], {.timeout = rank == 0 ? 2s : 1h}}; });
  const array lent = groups[0].allocate({element_type::int32, {32'768}});
  std::promise<future<void>> frozen;
  std::promise<void> thaw;
  std::jthread freezer{[&] {
    const node_lock locked{nodes[1]};
    frozen.set_value(groups[1].allreduce_async(std::vector<std::int32_t>(lent.size(), 1)));
    thaw.get_future().wait();
  }};
  future<void> summed = frozen.get_future().get();
  CHECK_THROWS("rank 1 does not answer", groups[0].allreduce(lent.writable()));
  std::ranges::fill(lent.writable().values<std::int32_t>(), 5);
  thaw.set_value();
  CHECK_THROWS("rank 1 does not answer", summed.get());
  BOOST_TEST(std::ranges::count(lent.values<std::int32_t>(), 5) == lent.size());

  const auto totals = job.on_each_rank([&](int rank) {
    const array values = rank == 0 ? lent : array{std::vector<std::int32_t>(lent.size(), 1)};
    group{nodes[rank]}.allreduce(values.writable());
    return std::ranges::count(values.values<std::int32_t>(), 6);
  });
  BOOST_TEST(totals == std::vector(2, lent.size()));
}

BOOST_AUTO_TEST_CASE(groups_and_their_arrays_leave_no_descriptor_behind) {
  const real_job job{2};
  std::vector<node> nodes = job.join_all();
  const auto descriptors_after = [&](int groups) {
    std::ignore = job.on_each_rank([&](int rank) {
      for (int i = 0; i < groups; ++i) {
        group world{nodes[rank]};
        world.allreduce(world.allocate({element_type::float32, {50'000}}).writable());
      }
      return rank;
    });
    return std::distance(std::filesystem::directory_iterator{"/proc/self/fd"}, {});
  };
  const std::ptrdiff_t before = descriptors_after(1);
  BOOST_TEST(descriptors_after(200) == before);
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::test
