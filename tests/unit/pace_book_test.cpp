#include <troupe/actors/training/director/pace_book.hpp>
#include <troupe/actors/training/loop/schedule.hpp>

#include <tests/support/checks.hpp>

#include <algorithm>
#include <chrono>
#include <functional>
#include <numeric>
#include <random>
#include <vector>

namespace troupe::test {
namespace {

using namespace std::chrono_literals;
using counts = std::vector<int>;

/// Trainers 1, 2 and so on, which report twice a second.
struct paced_job {
  paced_job(int count, int of_slices) : slices{of_slices}, trainers(count) {
    std::iota(trainers.begin(), trainers.end(), 1);
    book.start_over(slices, trainers);
  }

  /// `seconds` gives a trainer's time for a slice. Returns how often the shares have changed.
  int run(int rounds, const std::function<double(int trainer)>& seconds, double waiting = 0) {
    const auto length = [](double value) { return duration{static_cast<std::int64_t>(value * 1e9)}; };
    int changes = 0;
    for (int round = 0; round < rounds; ++round, now += 500ms) {
      const counts dealt = shares();
      for (int trainer = 0; trainer < std::ssize(dealt); ++trainer) {
        const double pace = seconds(trainer);
        if (book.note(trainers[trainer], {length(pace), length((pace * dealt[trainer]) + waiting)}, now)) {
          book.start_over(slices, trainers);
          ++changes;
          break;
        }
      }
    }
    return changes;
  }

  [[nodiscard]] counts shares() const { return book.shares(slices, trainers); }

  int slices;
  std::vector<std::uint64_t> trainers;
  pace_book book;
  time_point now;
};

BOOST_AUTO_TEST_SUITE(pace_book_test)

BOOST_AUTO_TEST_CASE(shares_start_even_and_come_within_a_ninth_of_the_best) {
  CHECK_PROPERTY([] {
    const int trainers = *rc::gen::inRange(1, 9);
    paced_job job{trainers, *rc::gen::inRange(1, 70)};
    for (int trainer = 0; trainer < trainers; ++trainer) {
      RC_ASSERT(job.shares()[trainer] == (share{job.slices, trainers, trainer}.count));
    }
    const auto paces = *rc::gen::container<std::vector<int>>(trainers, rc::gen::inRange(1, 30));
    job.run(100, [&](int trainer) { return paces[trainer] * 1e-3; });
    const counts dealt = job.shares();
    RC_ASSERT(std::reduce(dealt.begin(), dealt.end()) == job.slices);
    RC_ASSERT(dealt[0] > 0);
    if (job.slices >= trainers) {  // Else some have never been timed.
      const auto fit_in = [&](int time) {
        return std::transform_reduce(paces.begin(), paces.end(), 0, std::plus{},
                                     [=](int pace) { return time / pace; });
      };
      int best = paces[0];
      while (fit_in(best) < job.slices) {
        ++best;
      }
      for (int trainer = 0; trainer < trainers; ++trainer) {
        RC_ASSERT(9 * dealt[trainer] * paces[trainer] <= 10 * best);
      }
    }
  });
}

BOOST_AUTO_TEST_CASE(noise_and_single_bad_rounds_change_nothing) {
  paced_job job{4, 64};
  std::mt19937 random{1};  // NOLINT(cert-msc32-c,cert-msc51-cpp)
  int reports = 0;
  const auto noisy = [&](int) {
    return (++reports % 41 == 0 ? 0.1 : 0.01) * (0.95 + (static_cast<double>(random() % 100) / 1000));
  };
  BOOST_TEST(job.run(10'000, noisy) == 0);
}

BOOST_AUTO_TEST_CASE(nor_does_a_difference_that_is_small_beside_the_step) {
  const auto uneven = [](int trainer) { return trainer == 1 ? 0.002 : 0.001; };
  BOOST_TEST(paced_job(2, 12).run(100, uneven, 0.1) == 0);
  BOOST_TEST(paced_job(2, 12).run(100, uneven, 0.01) == 1);
}

BOOST_AUTO_TEST_CASE(a_slow_trainer_is_left_idle_and_tried_again_each_minute) {
  paced_job job{5, 20};
  const auto one_slow = [](int trainer) { return trainer == 2 ? 0.08 : 0.01; };
  BOOST_TEST(job.run(2, one_slow) == 1);
  BOOST_TEST(job.shares() == (counts{5, 5, 0, 5, 5}));
  BOOST_TEST((job.book.is_slow(3) && !job.book.is_slow(2)));
  BOOST_TEST(job.run(600, one_slow) == 8);
  BOOST_TEST(job.shares() == (counts{5, 5, 0, 5, 5}));
  job.run(130, [](int) { return 0.01; });
  BOOST_TEST(job.shares() == counts(5, 4));
  BOOST_TEST(!job.book.is_slow(3));
}

BOOST_AUTO_TEST_CASE(a_slice_that_is_slow_anywhere_is_passed_on_ever_more_rarely) {
  paced_job job{4, 8};
  const auto with_last_slice = [&](int trainer) {
    const counts dealt = job.shares();
    const bool has_it = dealt[trainer] > 0 && std::reduce(dealt.begin() + trainer + 1, dealt.end()) == 0;
    return has_it ? 0.01 + (0.5 / dealt[trainer]) : 0.01;
  };
  BOOST_TEST(job.run(10'000, with_last_slice) < 100);
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::test
