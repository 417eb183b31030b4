#pragma once

// The GPU's arithmetic, which gives the bits of the CPU's (NaN payloads aside). These functions only queue
// it. Views are contiguous and on that GPU, and need only the alignment of their elements.

#include <troupe/kernels/gpu/backend.hpp>

namespace troupe::gpu {

using view_list = std::span<const array_view* const>;

/// Arrays of one type and size, with their rising positions in the fixed tree.
struct terms {
  view_list arrays;
  std::span<const std::int64_t> positions;
};

/// The result is divided by `divisor`, unless that is 0. `output` may be one of the inputs.
void reduce(backend& device, reduce_op op, terms inputs, std::int64_t divisor, const array_view& output);

struct weight_update {
  update_rule rule;
  update_constants<float> narrow;  ///< Whichever has the arrays' type counts.
  update_constants<double> wide;
  terms gradients;
  view_list slots;   ///< The weights, and then their state.
  view_list copies;  ///< Empty ones are left out.
  std::span<const std::int64_t>
      rows;  ///< In host memory. If any, those of the slots that the gradients are for.
};

void update(backend& device, const weight_update& work);

void cast(backend& device, const array_view& source, const array_view& target);
void scale(backend& device, const array_view& source, double factor, const array_view& target);

/// Each element gets the low bytes of `bits`.
void fill(backend& device, const array_view& target, std::uint64_t bits);

/// `first`, one int64, gets the position of the first infinity or NaN, or else the number of values.
void find_non_finite(backend& device, const array_view& values, const array_view& first);

/// As the operator square_sums. `offset` is below `block`.
void square_sums(backend& device, terms gradients, std::int64_t block, std::int64_t offset, double divisor,
                 const array_view& sums);

}  // namespace troupe::gpu
