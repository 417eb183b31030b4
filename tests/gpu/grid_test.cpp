// The last block of grids that have more than 2^32 elements, in memory that is reserved and hardly touched.

#include <troupe/kernels/testing/host_grid.hpp>

#include <sys/mman.h>
#include <tests/support/checks.hpp>

#include <cmath>

namespace troupe::test {
namespace {

constexpr std::int64_t vast_size = (std::int64_t{1} << 32) + 4096 + 11;
constexpr gpu::extent vast_extent{vast_size, 0};

template <class T>
class vast {
public:
  vast() { BOOST_REQUIRE(start_ != MAP_FAILED); }
  ~vast() { munmap(start_, vast_size * sizeof(T)); }

  vast(const vast&) = delete;
  vast& operator=(const vast&) = delete;

  [[nodiscard]] std::byte* bytes() const { return static_cast<std::byte*>(start_); }
  T& operator[](std::int64_t position) const { return static_cast<T*>(start_)[position]; }

private:
  void* start_ = mmap(nullptr, vast_size * sizeof(T), PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
};

/// One is in a pack, and the other in the rest. That is left to the first block.
constexpr std::array vast_positions{vast_size - 6, vast_size - 1};

void run_both_ends(const gpu::launch& work, std::int64_t pack_size) {
  gpu::run_on_host(work, 0);
  gpu::run_on_host(work, vast_extent.tiles(pack_size) - 1);
}

BOOST_AUTO_TEST_SUITE(grid_test)

BOOST_AUTO_TEST_CASE(an_update_a_reduction_and_a_cast_reach_their_last_elements) {
  const vast<float> gradient;
  const vast<float> weights;
  const vast<float> sums;
  const vast<std::int16_t> rounded;
  std::ranges::for_each(vast_positions, [&](std::int64_t at) { gradient[at] = 4; });

  const gpu::update_job step{.elements = vast_extent,
                             .gradients = {gradient.bytes()},
                             .weights = weights.bytes(),
                             .narrow = {.divisor = 1, .rate = 2}};
  run_both_ends(gpu::update_launch{update_rule::sgd, element_type::float32, &step, 1, vast_extent.tiles(4)},
                4);
  const gpu::reduce_job sum{
      .elements = vast_extent, .inputs = {gradient.bytes(), weights.bytes()}, .output = sums.bytes()};
  run_both_ends(
      gpu::reduce_launch{reduce_op::sum, element_type::float32, false, &sum, 1, vast_extent.tiles(4)}, 4);
  run_both_ends(gpu::cast_launch{element_type::float32, element_type::int16, sums.bytes(), rounded.bytes(),
                                 vast_extent},
                8);
  for (const std::int64_t at : vast_positions) {
    BOOST_TEST(weights[at] == -8);
    BOOST_TEST(rounded[at] == -4);
  }
}

BOOST_AUTO_TEST_CASE(so_do_the_finite_check_the_norm_and_rows) {
  const vast<float> values;
  values[vast_size - 6] = 3;
  const std::int64_t blocks = (vast_size / 1024) + 1;
  const vast<double> lanes;
  gpu::run_on_host(
      gpu::square_lanes_launch{
          element_type::float32, {values.bytes()}, true, vast_size, 1024, 0, blocks, &lanes[0]},
      (blocks - 1) * 4 / gpu::block_threads);
  BOOST_TEST(lanes[((blocks - 1) * gpu::square_lanes) + 5] == 9);

  alignas(gpu::pack_bytes) const std::array<float, 4> slope{0, INFINITY, 0, 0};
  const std::int64_t row = (vast_size - 6) / 4;
  const gpu::update_job step{.elements = {4, 0},
                             .gradients = {reinterpret_cast<const std::byte*>(slope.data())},
                             .weights = values.bytes(),
                             .rows = &row,
                             .row_width = 4,
                             .narrow = {.divisor = 1, .rate = 1}};
  gpu::run_on_host(gpu::update_launch{update_rule::sgd, element_type::float32, &step, 1, 1});
  std::int64_t first = vast_size;
  run_both_ends(gpu::find_non_finite_launch{element_type::float32, values.bytes(), vast_extent, &first}, 4);
  BOOST_TEST(first == vast_size - 6);
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::test
