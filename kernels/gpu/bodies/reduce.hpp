#pragma once

#include <troupe/kernels/arithmetic/reduce_rules.hpp>
#include <troupe/kernels/gpu/bodies/packs.hpp>

namespace troupe::gpu {

template <reduce_op Op>
struct combine_packs {
  template <class T, int Size>
  TROUPE_HOST_DEVICE void operator()(pack<T, Size>& left, const pack<T, Size>& right) const {
    TROUPE_UNROLL
    for (int i = 0; i < Size; ++i) {
      left.at[i] = combine_one<Op>(left.at[i], right.at[i]);
    }
  }
};

/// All threads take the same branch, so one kernel serves every reduction at no cost to speak of.
struct combine_packs_by {
  reduce_op op;

  template <class T, int Size>
  TROUPE_HOST_DEVICE void operator()(pack<T, Size>& left, const pack<T, Size>& right) const {
    using enum reduce_op;
    if (op == sum || op == average) {
      combine_packs<sum>{}(left, right);
    } else if (op == product) {
      combine_packs<product>{}(left, right);
    } else if (op == min) {
      combine_packs<min>{}(left, right);
    } else if (op == max) {
      combine_packs<max>{}(left, right);
    } else if constexpr (std::integral<T>) {
      if (op == bit_and) {
        combine_packs<bit_and>{}(left, right);
      } else if (op == bit_or) {
        combine_packs<bit_or>{}(left, right);
      } else {
        combine_packs<bit_xor>{}(left, right);
      }
    }
  }
};

template <class T, class Output>
struct reduce_body {
  reduce_launch given;

  [[nodiscard]] std::int64_t blocks() const { return given.tiles; }

  TROUPE_HOST_DEVICE void operator()(std::int64_t tile, int thread) const {
    const reduce_job& job = job_of_tile(given.jobs, given.job_count, tile);
    sweep_tile<pack_size<T>>(*this, job.elements, tile - job.first_tile, thread, job);
  }

  template <int Size>
  TROUPE_HOST_DEVICE void work(std::int64_t position, const reduce_job& job) const {
    auto total = combine_leaves<T, Size>(job.inputs, position, combine_packs_by{given.op});
    if constexpr (std::floating_point<widened<T>>) {
      if (job.divisor != 0) {
        TROUPE_UNROLL
        for (int i = 0; i < Size; ++i) {
          total.at[i] /= static_cast<widened<T>>(job.divisor);
        }
      }
    }
    store(convert_pack<Output>(total), job.output, position);
  }
};

}  // namespace troupe::gpu
