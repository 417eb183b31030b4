// Reductions, block by block, so that partial results stay in the first-level cache.

#include <troupe/kernels/arithmetic/convert.hpp>
#include <troupe/kernels/arithmetic/reduce_rules.hpp>
#include <troupe/kernels/cpu/ieee_mode.hpp>
#include <troupe/kernels/cpu/simd.hpp>
#include <troupe/messages/arrays/copy_bytes.hpp>
#include <troupe/messages/text/fail.hpp>

#include <algorithm>
#include <cmath>
#include <cstring>

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "troupe/kernels/cpu/reduce.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace troupe::cpu::HWY_NAMESPACE {
namespace {

/// `output` is either one of the inputs or apart from both.
using combine_function = void (*)(const std::byte* left, const std::byte* right, std::byte* output,
                                  std::int64_t count);

// A plain loop, which the compiler vectorises for each target: Highway 1.0 lacks several of these operations
// for 8- and 64-bit integers.
template <reduce_op Op, class T>
void combine_all(const std::byte* left, const std::byte* right, std::byte* output, std::int64_t count) {
  const auto* lefts = reinterpret_cast<const T*>(left);
  const auto* rights = reinterpret_cast<const T*>(right);
  auto* outputs = reinterpret_cast<T*>(output);
#if HWY_COMPILER_CLANG
#pragma clang loop vectorize(assume_safety)
#else
#pragma GCC ivdep
#endif
  for (std::int64_t i = 0; i < count; ++i) {
    outputs[i] = combine_one<Op>(lefts[i], rights[i]);
  }
}

template <class T>
combine_function combiner_for(reduce_op op) {
  using wrapping = std::conditional_t<std::integral<T>, hwy::MakeUnsigned<T>, T>;
  switch (op) {
      // clang-format off
    case reduce_op::sum:
    case reduce_op::average: return combine_all<reduce_op::sum, wrapping>;
    case reduce_op::product: return combine_all<reduce_op::product, wrapping>;
    case reduce_op::min: return combine_all<reduce_op::min, T>;
    case reduce_op::max: return combine_all<reduce_op::max, T>;
    case reduce_op::bit_and: return combine_all<reduce_op::bit_and, hwy::MakeUnsigned<T>>;
    case reduce_op::bit_or: return combine_all<reduce_op::bit_or, hwy::MakeUnsigned<T>>;
    case reduce_op::bit_xor: break;
      // clang-format on
  }
  return combine_all<reduce_op::bit_xor, hwy::MakeUnsigned<T>>;
}

template <class T>
void divide(const std::byte* sum, std::size_t divisor, std::byte* output, std::int64_t count) {
  for (std::int64_t i = 0; i < count; ++i) {
    reinterpret_cast<T*>(output)[i] = reinterpret_cast<const T*>(sum)[i] / static_cast<T>(divisor);
  }
}

combine_function combiner(reduce_op op, element_type type) {
  return visit(type, [&]<class T>(T) { return combiner_for<widened<T>>(op); });
}

void reduce_range(const reduction& work, std::int64_t first, std::int64_t end) {
  const element_type wide = partial_type(work.type);
  const element_type output_type = work.partial_output ? wide : work.type;
  const combine_function merge = combiner(work.op, wide);

  constexpr std::int64_t block_bytes = 4096;
  alignas(64) std::array<std::array<std::byte, block_bytes>, sum_tree::max_depth> partials;
  std::array<const std::byte*, sum_tree::max_depth> stack{};
  const std::int64_t block_size = block_bytes / size_of(wide);

  for (std::int64_t offset = first; offset < end; offset += block_size) {
    const std::int64_t count = std::min(block_size, end - offset);
    std::byte* const output = work.output + (offset * size_of(output_type));
    std::byte* const total = output_type != wide ? partials[0].data() : output;
    work.tree.walk(
        [&](std::size_t input, std::size_t depth) {
          const bool partial = !work.partial_inputs.empty() && work.partial_inputs[input] != 0;
          const element_type type = partial ? wide : work.type;
          stack[depth] = work.inputs[input] + (offset * size_of(type));
          if (type != wide) {
            cast(type, stack[depth], wide, partials[depth].data(), count);
            stack[depth] = partials[depth].data();
          }
        },
        [&](std::size_t depth, bool last) {
          std::byte* const merged = last ? total : partials[depth].data();
          merge(stack[depth], stack[depth + 1], merged, count);
          stack[depth] = merged;
        });
    if (work.op == reduce_op::average && !work.partial_output) {
      const std::size_t divisor = work.leaves != 0 ? work.leaves : work.inputs.size();
      (wide == element_type::float32 ? divide<float> : divide<double>)(stack[0], divisor, total, count);
      stack[0] = total;
    }
    if (stack[0] != output) {
      cast(wide, stack[0], output_type, output, count);
    }
    for (std::byte* copy : work.copies) {
      copy_bytes(copy + (offset * size_of(output_type)), output, count * size_of(output_type));
    }
  }
}

}  // namespace
}  // namespace troupe::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace troupe::cpu {

HWY_EXPORT(combiner);
HWY_EXPORT(reduce_range);

void check_reduction(reduce_op op, element_type type) {
  if (op > reduce_op::bit_xor) {
    refuse("there is no reduction number {}", static_cast<int>(op));
  }
  if (is_float(type) ? op >= reduce_op::bit_and : op == reduce_op::average) {
    refuse("'{}' is not defined for {}", detail::reduce_op_names.at(static_cast<std::size_t>(op)),
           to_string(type));
  }
}

void combine(reduce_op op, element_type type, const std::byte* left, const std::byte* right,
             std::byte* output, std::int64_t count) {
  const ieee_mode mode;
  HWY_DYNAMIC_DISPATCH(combiner)(op, type)(left, right, output, count);
}

void reduce(const reduction& work, std::int64_t first, std::int64_t count) {
  check_reduction(work.op, work.type);
  const ieee_mode mode;
  HWY_DYNAMIC_DISPATCH(reduce_range)(work, first, first + count);
}

}  // namespace troupe::cpu
#endif
