// The fused optimizer step. It works in blocks small enough for the first-level cache, so that each gradient,
// weight and state is read from memory once, however many gradients and copies there are.

#include <troupe/kernels/cpu/ieee_mode.hpp>
#include <troupe/kernels/cpu/simd.hpp>
#include <troupe/messages/copy_bytes.hpp>

#include <algorithm>
#include <cmath>
#include <cstring>

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "troupe/kernels/cpu/update.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace troupe::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

constexpr std::size_t block_size = 512;
constexpr std::size_t prefetch_distance = 256;
using block = std::array<float, block_size>;

template <class V>
HWY_INLINE V root(V value) {
  return hn::Sqrt(value);
}

#include <troupe/kernels/update_rules.inc>

/// Calls `step(tag, i)` for whole vectors, and then for single elements.
template <class Step>
HWY_INLINE void sweep(std::size_t count, const Step& step) {
  const hn::ScalableTag<float> whole;
  std::size_t i = 0;
  for (; i + hn::Lanes(whole) <= count; i += hn::Lanes(whole)) {
    step(whole, i);
  }
  for (; i < count; ++i) {
    step(hn::CappedTag<float, 1>{}, i);
  }
}

template <class Tag>
HWY_INLINE update_constants<hn::Vec<Tag>> broadcast(Tag tag, const update_constants<float>& c) {
  return {hn::Set(tag, c.divisor),     hn::Set(tag, c.rate),
          hn::Set(tag, c.decay),       hn::Set(tag, c.epsilon),
          hn::Set(tag, c.keep_first),  hn::Set(tag, c.take_first),
          hn::Set(tag, c.keep_second), hn::Set(tag, c.take_second),
          hn::Set(tag, c.root_scale),  c.has_decay};
}

void add(const float* left, const float* right, float* sum, std::size_t count) {
  sweep(count, [&](auto tag, std::size_t i) HWY_ATTR {
    hn::StoreU(hn::LoadU(tag, left + i) + hn::LoadU(tag, right + i), tag, sum + i);
  });
}

/// Updates one block from the gradient `left + right`, or `left` alone if `right` is null.
template <update_rule Rule>
void update_block(const weight_update& work, const float* left, const float* right, std::size_t offset,
                  std::size_t count) {
  const update_constants<float> constants = work.constants;
  float* const weights = work.weights;
  const std::array<float*, 2> state = work.state;
  const std::span<float* const> copies = work.copies;
  sweep(count, [&](auto tag, std::size_t i) HWY_ATTR {
    const std::size_t at = offset + i;
    // Other processes have just written some gradients and read the copies, so these lie in other cores'
    // caches.
    __builtin_prefetch(left + i + prefetch_distance);
    for (float* copy : copies) {
      prefetch_for_writing(copy + at + prefetch_distance);
    }
    auto gradient = hn::LoadU(tag, left + i);
    if (right != nullptr) {
      __builtin_prefetch(right + i + prefetch_distance);
      gradient = gradient + hn::LoadU(tag, right + i);
    }
    auto weight = hn::LoadU(tag, weights + at);
    auto first = state_count(Rule) > 0 ? hn::LoadU(tag, state[0] + at) : hn::Zero(tag);
    auto second = state_count(Rule) > 1 ? hn::LoadU(tag, state[1] + at) : hn::Zero(tag);
    apply_rule<Rule>(broadcast(tag, constants), gradient, weight, first, second);
    hn::StoreU(weight, tag, weights + at);
    if constexpr (state_count(Rule) > 0) {
      hn::StoreU(first, tag, state[0] + at);
    }
    if constexpr (state_count(Rule) > 1) {
      hn::StoreU(second, tag, state[1] + at);
    }
    for (float* copy : copies) {
      hn::StoreU(weight, tag, copy + at);
    }
  });
}

void update_range(const weight_update& work, std::size_t first, std::size_t end) {
  using enum update_rule;
  constexpr std::array rules{update_block<sgd>,     update_block<momentum>, update_block<nesterov>,
                             update_block<adagrad>, update_block<adadelta>, update_block<rmsprop>,
                             update_block<adam>,    update_block<adamw>};
  const auto apply = rules.at(static_cast<std::size_t>(work.rule));

  alignas(64) std::array<block, sum_tree::max_depth> sums;
  std::array<const float*, sum_tree::max_depth> stack{};
  for (std::size_t offset = first; offset < end; offset += block_size) {
    const std::size_t count = std::min(block_size, end - offset);
    work.tree.walk(
        [&](std::size_t input, std::size_t depth) { stack[depth] = work.gradients[input] + offset; },
        [&](std::size_t depth, bool last) {
          if (!last) {  // The last addition is part of the update.
            add(stack[depth], stack[depth + 1], sums[depth].data(), count);
            stack[depth] = sums[depth].data();
          }
        });
    apply(work, stack[0], stack[1], offset, count);
  }
}

bool all_finite_range(const float* values, std::size_t count) {
  constexpr std::uint32_t infinity = 0x7F80'0000;
  std::uint32_t largest = 0;
  for (std::size_t i = 0; i < count; ++i) {
    largest = std::max(largest, detail::same_bits<std::uint32_t>(values[i]) & infinity);
  }
  return largest != infinity;
}

std::int64_t target() {
  return HWY_TARGET;
}

}  // namespace
}  // namespace troupe::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace troupe::cpu {

HWY_EXPORT(update_range);
HWY_EXPORT(all_finite_range);
HWY_EXPORT(target);

void update(const weight_update& work, std::int64_t first, std::int64_t count) {
  const ieee_mode mode;
  HWY_DYNAMIC_DISPATCH(update_range)(work, first, first + count);
}

bool all_finite(std::span<const float> values) {
  return HWY_DYNAMIC_DISPATCH(all_finite_range)(values.data(), values.size());
}

std::string_view instruction_set() {
  const std::string_view name = hwy::TargetName(HWY_DYNAMIC_DISPATCH(target)());
  return name.starts_with("AVX3") ? "AVX-512" : name;
}

}  // namespace troupe::cpu
#endif
