#pragma once

// The blocks' sums of squares, in the order that operators/square_sums.cpp states. Four threads share a block
// and keep four of its running sums each; a second kernel folds them.

#include <troupe/kernels/gpu/bodies/reduce.hpp>

namespace troupe::gpu {

template <class T>
struct square_lanes_body {
  static constexpr int own_lanes = 4;
  static constexpr int sharers = square_lanes / own_lanes;

  square_lanes_launch given;

  [[nodiscard]] std::int64_t blocks() const { return (((given.blocks * sharers) - 1) / block_threads) + 1; }

  TROUPE_HOST_DEVICE void operator()(std::int64_t group, int thread) const {
    const std::int64_t worker = (group * block_threads) + thread;
    const std::int64_t index = worker / sharers;
    if (index >= given.blocks) {
      return;
    }
    const std::int64_t start = index == 0 ? 0 : (index * given.block) - given.offset;
    const std::int64_t whole_end = ((index + 1) * given.block) - given.offset;
    const std::int64_t end = whole_end < given.count ? whole_end : given.count;
    const auto address = reinterpret_cast<std::uintptr_t>(given.gradients[0]) + (start * sizeof(T));

    pack<double, own_lanes> sums{};
    std::int64_t position = start + (worker % sharers * own_lanes);
    if (given.aligned_alike && address % pack_bytes == 0) {
      for (; position + own_lanes <= end; position += square_lanes) {
        const auto values = gradient_at<own_lanes>(position);
        TROUPE_UNROLL
        for (int lane = 0; lane < own_lanes; ++lane) {
          sums.at[lane] += values.at[lane] * values.at[lane];
        }
      }
    }
    for (; position < end; position += square_lanes) {
      TROUPE_UNROLL
      for (int lane = 0; lane < own_lanes; ++lane) {
        if (position + lane < end) {
          const double value = gradient_at<1>(position + lane).at[0];
          sums.at[lane] += value * value;
        }
      }
    }
    store(sums, reinterpret_cast<std::byte*>(given.lanes), worker * own_lanes);
  }

  template <int Size>
  [[nodiscard]] TROUPE_HOST_DEVICE pack<double, Size> gradient_at(std::int64_t position) const {
    return convert_pack<double>(
        combine_leaves<T, Size>(given.gradients, position, combine_packs<reduce_op::sum>{}));
  }
};

struct fold_lanes_body {
  fold_lanes_launch given;

  [[nodiscard]] std::int64_t blocks() const { return ((given.blocks - 1) / block_threads) + 1; }

  TROUPE_HOST_DEVICE void operator()(std::int64_t group, int thread) const {
    if (const std::int64_t index = (group * block_threads) + thread; index < given.blocks) {
      const auto* lanes = reinterpret_cast<const std::byte*>(given.lanes);
      given.sums[index] =
          fold(load<double, square_lanes>(lanes, index * square_lanes)) / given.divisor / given.divisor;
    }
  }

  template <int Size>
  TROUPE_HOST_DEVICE static double fold(const pack<double, Size>& sums) {
    if constexpr (Size == 1) {
      return sums.at[0];
    } else {
      pack<double, Size / 2> half;
      TROUPE_UNROLL
      for (int lane = 0; lane < Size / 2; ++lane) {
        half.at[lane] = sums.at[lane] + sums.at[lane + (Size / 2)];
      }
      return fold(half);
    }
  }
};

}  // namespace troupe::gpu
