#pragma once

// The blocks' sums of squares, in the order that operators/square_sums.cpp states. Four threads share a block
// and keep four of its running sums each; a second kernel folds them.

#include <troupe/kernels/gpu/bodies/reduce.hpp>

namespace troupe::gpu {

template <class T>
struct square_lanes_body {
  static constexpr int own_lanes = 4;
  static constexpr int sharers = square_lanes / own_lanes;

  /// With one gradient a thread loads this many packs at once, or the memory would wait for it.
  static constexpr int packs_ahead = 128 / sizeof(pack<T, own_lanes>);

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
      constexpr std::int64_t stride = std::int64_t{packs_ahead} * square_lanes;
      const bool one_gradient = given.gradients[tree_slots / 2] == nullptr;
      for (; one_gradient && position + stride - square_lanes + own_lanes <= end; position += stride) {
        std::array<pack<T, own_lanes>, packs_ahead> loaded;
        TROUPE_UNROLL
        for (std::int64_t i = 0; i < packs_ahead; ++i) {
          loaded[i] = load<T, own_lanes>(given.gradients[0], position + (i * square_lanes));
        }
        TROUPE_UNROLL
        for (int i = 0; i < packs_ahead; ++i) {
          add_squares(sums, convert_pack<double>(loaded[i]));
        }
      }
      for (; position + own_lanes <= end; position += square_lanes) {
        add_squares(sums, gradient_at<own_lanes>(position));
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

  TROUPE_HOST_DEVICE static void add_squares(pack<double, own_lanes>& sums,
                                             const pack<double, own_lanes>& values) {
    TROUPE_UNROLL
    for (int lane = 0; lane < own_lanes; ++lane) {
      sums.at[lane] += values.at[lane] * values.at[lane];
    }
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
