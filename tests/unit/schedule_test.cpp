#include <troupe/actors/training/loop/partial_sums.hpp>
#include <troupe/actors/training/loop/schedule.hpp>
#include <troupe/kernels/arithmetic/sum_tree.hpp>

#include <tests/support/checks.hpp>

#include <numeric>
#include <set>

namespace troupe::test {
namespace {

using indices = std::vector<std::int64_t>;

std::int64_t from_to(std::int64_t least, std::int64_t most) {
  return *rc::gen::inRange(least, most + 1);
}

BOOST_AUTO_TEST_SUITE(schedule_test)

BOOST_AUTO_TEST_CASE(five_terms_are_summed_as_four_and_one) {
  const double big = 0x1p53;  // Adding 1 to it changes nothing.
  BOOST_TEST(sum_tree{5}.sum(std::vector<double>{big, 1, 1, 1, -big}) == 2);
  BOOST_TEST(sum_tree{5}.sum(std::vector<double>{big, 0, 0, 1, -big}) == 0);
}

BOOST_AUTO_TEST_CASE(every_sample_comes_once_an_epoch_for_any_number_of_trainers) {
  CHECK_PROPERTY([](std::uint64_t seed) {
    proto::TrainingPlan plan;
    plan.set_samples(from_to(1, 300));
    plan.set_batch(from_to(1, 70));
    plan.set_slices(from_to(1, 20));
    plan.set_epochs(2);
    plan.set_shuffle(true);
    plan.set_seed(seed);
    const schedule order{plan};
    std::vector<int> every(plan.slices());
    std::iota(every.begin(), every.end(), 0);
    const auto trainers = static_cast<int>(from_to(1, 7));
    std::array<indices, 2> seen;
    for (std::int64_t step = 0; step < order.steps(); ++step) {
      const std::vector<slice_plan> alone = order.slices_for(step, every);
      for (int trainer = 0; trainer < trainers; ++trainer) {
        const share own{plan.slices(), trainers, trainer};
        for (const slice_plan& part :
             order.slices_for(step, std::span{every}.subspan(own.first, own.count))) {
          RC_ASSERT((part.samples == alone.at(part.index).samples && part.seed == alone.at(part.index).seed));
          std::ranges::copy(part.samples, std::back_inserter(seen.at(part.epoch)));
        }
      }
    }
    RC_ASSERT((plan.samples() < 20 || seen[0] != seen[1]));
    indices all(plan.samples());
    std::iota(all.begin(), all.end(), 0);
    for (indices& epoch : seen) {
      std::ranges::sort(epoch);
      RC_ASSERT(epoch == all);
    }
  });
}

BOOST_AUTO_TEST_CASE(a_shuffle_of_a_trillion_needs_no_memory_and_spreads_evenly) {
  constexpr std::int64_t size = 1'000'000'000'000;
  const shuffle order{size, 7};
  std::array<int, 10> tenths{};
  for (std::int64_t position = 0; position < 10'000; ++position) {
    ++tenths.at(order[position] / (size / 10));
  }
  BOOST_TEST(std::ranges::min(tenths) > 850);
}

BOOST_AUTO_TEST_CASE(adding_subtrees_early_changes_no_bit) {
  CHECK_PROPERTY([](unsigned seed) {
    const std::int64_t slices = from_to(1, 70);
    const std::int64_t trainers = from_to(1, 9);
    std::mt19937 random{seed};
    std::vector<double> leaves(slices);
    std::ranges::generate(leaves, [&] { return std::normal_distribution<double>{}(random); });

    indices positions;
    std::vector<double> pushed;
    for (std::int64_t trainer = 0; trainer < trainers; ++trainer) {
      const share mine{slices, trainers, trainer};
      indices order(mine.count);
      std::iota(order.begin(), order.end(), mine.first);
      std::ranges::shuffle(order, random);
      partial_sums sums{[] { return array::zeros({element_type::float32, {1}}); },
                        [](const array& term, const array& total) {
                          total.writable().values<float>()[0] += term.values<float>()[0];
                        }};
      sums.start(slices);
      for (const std::int64_t index : order) {
        sums.add(index, {sums.take_buffer(), leaves[index], 1});
        sums.reuse_terms();
      }
      for (const auto& [first, sum] : sums.sums()) {
        positions.push_back(first);
        pushed.push_back(sum.loss);
      }
    }
    RC_ASSERT(sum_tree{positions}.sum(pushed) == sum_tree{leaves.size()}.sum(leaves));
    RC_ASSERT((trainers > 1 || pushed.size() == 1));
  });
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::test
