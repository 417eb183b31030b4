#pragma once

// The fused optimizer step: it sums the gradients, applies the rule and writes the copies in one pass.

#include <troupe/kernels/gpu/bodies/reduce.hpp>

#include <cmath>

namespace troupe::gpu {

template <class T>
TROUPE_HOST_DEVICE T root(T value) {
  return std::sqrt(value);
}

#include <troupe/kernels/arithmetic/update_rules.inc>

template <update_rule Rule, class T>
struct update_body {
  update_launch given;

  [[nodiscard]] std::int64_t blocks() const { return given.tiles; }

  TROUPE_HOST_DEVICE void operator()(std::int64_t tile, int thread) const {
    // A copy would take so many registers that too few threads were left to keep the memory busy.
    const update_job& job = job_of_tile(given.jobs, given.job_count, tile);
    if constexpr (std::same_as<T, float>) {
      sweep_tile<pack_size<T>>(*this, job.elements, tile - job.first_tile, thread, job, job.narrow);
    } else {
      sweep_tile<pack_size<T>>(*this, job.elements, tile - job.first_tile, thread, job, job.wide);
    }
  }

  template <int Size>
  TROUPE_HOST_DEVICE void work(std::int64_t position, const update_job& job,
                               const update_constants<T>& constants) const {
    std::int64_t home = position;
    if (job.rows != nullptr) {
      const std::int64_t row = position / job.row_width;
      home += (job.rows[row] - row) * job.row_width;
    }
    pack<T, Size> weights = load<T, Size>(job.weights, home);
    std::array<pack<T, Size>, 2> state{};
    TROUPE_UNROLL
    for (int slot = 0; slot < state_count(Rule); ++slot) {
      state[slot] = load<T, Size>(job.state[slot], home);
    }
    const auto sums = combine_leaves<T, Size>(job.gradients, position, combine_packs<reduce_op::sum>{});

    TROUPE_UNROLL
    for (int i = 0; i < Size; ++i) {
      apply_rule<Rule>(constants, sums.at[i], weights.at[i], state[0].at[i], state[1].at[i]);
    }

    store(weights, job.weights, home);
    TROUPE_UNROLL
    for (int slot = 0; slot < state_count(Rule); ++slot) {
      store(state[slot], job.state[slot], home);
    }
    TROUPE_UNROLL
    for (std::byte* copy : job.copies) {
      if (copy != nullptr) {
        store(weights, copy, position);
      }
    }
  }
};

}  // namespace troupe::gpu
