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
      check_every_reduction(home, world, lengths[2], array_copier{home}.place_named(target_name()));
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

BOOST_AUTO_TEST_CASE(aligned_parameters_have_those_bits_too_and_zeros_between_them) {
  const auto train = [](node& home, std::int64_t alignment, const std::string& device) {
    const array_copier carrier{home};
    training_options options = toy_on(device, device);
    options.alignment = alignment;
    const std::vector<float> first(toy_size, 0.5F);
    const auto some = [&](std::size_t count) { return std::span{first}.first(count); };
    training run{home, {{"a", some(1)}, {"none", some(0)}, {"b", some(2099)}, {"c", some(3)}}, options};
    while (training_step* step = run.next()) {
      for (slice& part : step->slices()) {
        part.skip_zeroing();
        for (const char* name : {"a", "b", "c"}) {
          const array weights = carrier.copy_of(step->weight(name));
          std::vector<float> gradients(weights.size());
          toy_backward(weights.values<float>(), part.samples(), gradients);
          carrier.copy(gradients, part.gradient(name));
        }
        part.report(0);
      }
    }
    const auto* start = run.weight("a").data();
    if (run.weight("b").data() - start != alignment || (run.weight("c").data() - start) % alignment != 0) {
      throw std::logic_error{"a parameter is misaligned"};
    }
    const array_view gap{const_cast<std::byte*>(start) + 4,
                         {element_type::uint8, {alignment - 4}},
                         {.on_gpu = run.weight("a").on_gpu()}};
    return std::vector{carrier.copy_of(run.weight("b")), carrier.copy_of(run.weight("c")),
                       carrier.copy_of(gap)};
  };
  node alone = node::join();
  std::vector<array> wanted = train(alone, 4, "cpu");
  wanted.back() = std::vector<std::uint8_t>(252);
  for (const std::vector<array>& got :
       on_real_nodes(3, lane_choice::shm, [&](node& home) { return train(home, 256, target_name()); })) {
    BOOST_TEST(std::ranges::equal(got, wanted, same_bits));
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
