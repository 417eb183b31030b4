// Collectives, the parameter client and training with arrays on the target device, between real nodes.

#include <tests/gpu/loops.hpp>
#include <tests/gpu/target.hpp>
#include <tests/support/checks.hpp>
#include <tests/support/conformance.hpp>
#include <tests/support/real_job.hpp>

namespace troupe::test {
namespace {

/// What each rank's `work` gives.
template <class Work>
auto on_real_nodes(int ranks, lane_choice lane, const Work& work) {
  const real_job job{ranks, lane};
  std::vector<node> nodes = job.join_all();
  return job.on_each_rank([&](int rank) {
    start_target(nodes[rank]);
    return work(nodes[rank]);
  });
}

/// The shards' device, and the loop's.
std::vector<std::pair<std::string, std::string>> placements() {
  return {{target_name(), target_name()}, {target_name(), ""}, {"cpu", target_name()}};
}

BOOST_AUTO_TEST_SUITE(clients_test)

BOOST_AUTO_TEST_CASE(every_collective) {
  // The last has many of the chunks in which a GPU's memory is staged.
  const std::array<std::int64_t, 4> lengths{0, 1, 700, target_is_real_gpu() ? 3'000'001 : 40'001};
  for (const auto& [ranks, lane] :
       {std::pair{1, lane_choice::shm}, {3, lane_choice::shm}, {2, lane_choice::tcp}}) {
    BOOST_CHECK_NO_THROW(on_real_nodes(ranks, lane, [&](node& home) {
      group world{home};
      check_every_call(home, world, lengths, target_name() == "gpu");
      return 0;
    }));
  }
}

BOOST_AUTO_TEST_CASE(training_has_the_bits_of_one_cpu) {
  node alone = node::join();
  const std::vector<float> wanted = train_toy(alone, toy_on("cpu", ""));
  for (const auto& [ranks, lane] :
       {std::pair{1, lane_choice::shm}, {3, lane_choice::shm}, {2, lane_choice::tcp}}) {
    for (const auto& [shards, loop] : placements()) {
      const training_options options = toy_on(shards, loop);
      for (const array& weights :
           on_real_nodes(ranks, lane, [&](node& home) { return train_toy_anywhere(home, options); })) {
        BOOST_TEST(same_bits(weights, wanted),
                   ranks << " ranks, shards on " << shards << ", loop on " << loop);
      }
    }
  }
}

BOOST_AUTO_TEST_CASE(so_has_the_parameter_client) {
  for (const int ranks : {1, 3}) {
    const auto results_with = [ranks](lane_choice lane, const std::pair<std::string, std::string>& place) {
      return on_real_nodes(
                 ranks, lane,
                 [&](node& home) { return push_and_pull_anywhere(home, place.first, place.second); })
          .back();
    };
    const std::vector<array> wanted = results_with(lane_choice::tcp, {"cpu", ""});
    for (const auto& place : placements()) {
      BOOST_TEST(std::ranges::equal(results_with(lane_choice::shm, place), wanted, same_bits),
                 ranks << " ranks, shards on " << place.first << ", loop on " << place.second);
    }
  }
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::test
