// The fused optimizer step. It works in blocks small enough for the first-level cache, so that each gradient,
// weight and state is read from memory once, however many gradients and copies there are.

#include <troupe/kernels/arithmetic/convert.hpp>
#include <troupe/kernels/cpu/ieee_mode.hpp>
#include <troupe/kernels/cpu/simd.hpp>
#include <troupe/messages/arrays/copy_bytes.hpp>

#include <hwy/cache_control.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <vector>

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

template <class V>
HWY_INLINE V root(V value) {
  return hn::Sqrt(value);
}

#include <troupe/kernels/arithmetic/update_rules.inc>

/// Calls `step(tag, i)` for whole vectors, and then for single elements.
template <class T, class Step>
HWY_INLINE void sweep(std::size_t count, const Step& step) {
  const hn::ScalableTag<T> whole;
  std::size_t i = 0;
  for (; i + hn::Lanes(whole) <= count; i += hn::Lanes(whole)) {
    step(whole, i);
  }
  for (; i < count; ++i) {
    step(hn::CappedTag<T, 1>{}, i);
  }
}

template <class Tag, class T>
HWY_INLINE update_constants<hn::Vec<Tag>> broadcast(Tag tag, const update_constants<T>& c) {
  return {hn::Set(tag, c.divisor),
          hn::Set(tag, c.rate),
          hn::Set(tag, c.decay),
          hn::Set(tag, c.epsilon),
          hn::Set(tag, c.keep_first),
          hn::Set(tag, c.take_first),
          hn::Set(tag, c.keep_second),
          hn::Set(tag, c.take_second),
          hn::Set(tag, c.root_scale),
          c.has_decay,
          c.multiplies};
}

template <class T>
void add(const T* left, const T* right, T* sum, std::size_t count) {
  sweep<T>(count, [&](auto tag, std::size_t i) HWY_ATTR {
    hn::StoreU(hn::LoadU(tag, left + i) + hn::LoadU(tag, right + i), tag, sum + i);
  });
}

/// Writes a block of new weights past the caches, where they are aligned for that.
template <class T>
void stream_block(const T* source, T* target, std::size_t count) {
  const hn::ScalableTag<T> tag;
  std::size_t i = 0;
  if (reinterpret_cast<std::uintptr_t>(target) % (hn::Lanes(tag) * sizeof(T)) == 0) {
    for (; i + hn::Lanes(tag) <= count; i += hn::Lanes(tag)) {
      hn::Stream(hn::LoadU(tag, source + i), tag, target + i);
    }
  }
  std::copy(source + i, source + count, target + i);
}

/// Updates one block from the gradient `left + right`, or `left` alone if `right` is null.
template <update_rule Rule, class T>
void update_block(const weight_update<T>& work, const T* left, const T* right, std::size_t offset,
                  std::size_t count) {
  const update_constants<T> constants = work.constants;
  T* const weights = work.weights;
  const std::array<T*, 2> state = work.state;
  const std::span<T* const> copies = work.streaming ? std::span<T* const>{} : work.copies;
  // Where there are copies, other processes have just read them and written some gradients, so these lie in
  // other cores' caches. Otherwise the processor fetches ahead better by itself.
  const auto fetch_ahead = [shared = !work.copies.empty()](const T* now) {
    if (shared) {
      prefetch(now + prefetch_distance, 1);
    }
  };
  sweep<T>(count, [&](auto tag, std::size_t i) HWY_ATTR {
    const std::size_t at = offset + i;
    fetch_ahead(left + i);
    for (T* copy : copies) {
      prefetch_for_writing(copy + at + prefetch_distance);
    }
    auto gradient = hn::LoadU(tag, left + i);
    if (right != nullptr) {
      fetch_ahead(right + i);
      gradient = gradient + hn::LoadU(tag, right + i);
    }
    const auto load = [&](const T* values) HWY_ATTR {
      fetch_ahead(values + at);
      return hn::LoadU(tag, values + at);
    };
    auto weight = load(weights);
    auto first = state_count(Rule) > 0 ? load(state[0]) : hn::Zero(tag);
    auto second = state_count(Rule) > 1 ? load(state[1]) : hn::Zero(tag);
    apply_rule<Rule>(broadcast(tag, constants), gradient, weight, first, second);
    hn::StoreU(weight, tag, weights + at);
    if constexpr (state_count(Rule) > 0) {
      hn::StoreU(first, tag, state[0] + at);
    }
    if constexpr (state_count(Rule) > 1) {
      hn::StoreU(second, tag, state[1] + at);
    }
    for (T* copy : copies) {
      hn::StoreU(weight, tag, copy + at);
    }
  });
  for (T* copy : work.copies.subspan(copies.size())) {
    stream_block(weights + offset, copy + offset, count);
  }
}

template <class T>
void update_range(const weight_update<T>& work, std::size_t first, std::size_t end) {
  using enum update_rule;
  constexpr std::array rules{update_block<sgd, T>,     update_block<momentum, T>, update_block<nesterov, T>,
                             update_block<adagrad, T>, update_block<adadelta, T>, update_block<rmsprop, T>,
                             update_block<adam, T>,    update_block<adamw, T>};
  const auto apply = rules.at(static_cast<std::size_t>(work.rule));

  alignas(64) std::array<std::array<T, block_size>, sum_tree::max_depth> sums;
  std::array<const T*, sum_tree::max_depth> stack{};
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
  hwy::FlushStream();
}

void update_floats(const weight_update<float>& work, std::size_t first, std::size_t end) {
  update_range(work, first, end);
}

void update_doubles(const weight_update<double>& work, std::size_t first, std::size_t end) {
  update_range(work, first, end);
}

/// Calls `update(row, its gradient)` for each, and fetches the next few meanwhile.
template <class Update>
HWY_INLINE void each_row(std::span<float* const> rows, const float* gradients, std::size_t width,
                         std::size_t floats, const Update& update) {
  constexpr std::size_t look_ahead = 8;
  for (std::size_t i = 0; i < rows.size(); ++i) {
    if (i + look_ahead < rows.size()) {
      prefetch(rows[i + look_ahead], std::min<std::size_t>(floats * sizeof(float), 1024));
      prefetch(rows[i + look_ahead] + floats - 1, 1);
    }
    update(rows[i], gradients + (i * width));
  }
}

template <update_rule Rule>
void update_each_row(const update_constants<float> constants, std::span<float* const> rows,
                     const float* gradients, std::size_t width) {
  each_row(rows, gradients, width, width * (1 + state_count(Rule)),
           [&](float* row, const float* slope) HWY_ATTR {
             sweep<float>(width, [&](auto tag, std::size_t i) HWY_ATTR {
               auto weight = hn::LoadU(tag, row + i);
               auto first = state_count(Rule) > 0 ? hn::LoadU(tag, row + width + i) : hn::Zero(tag);
               auto second = state_count(Rule) > 1 ? hn::LoadU(tag, row + (2 * width) + i) : hn::Zero(tag);
               apply_rule<Rule>(broadcast(tag, constants), hn::LoadU(tag, slope + i), weight, first, second);
               hn::StoreU(weight, tag, row + i);
               if constexpr (state_count(Rule) > 0) {
                 hn::StoreU(first, tag, row + width + i);
               }
               if constexpr (state_count(Rule) > 1) {
                 hn::StoreU(second, tag, row + (2 * width) + i);
               }
             });
           });
}

/// The squares are added in eight running sums, however wide the vectors are, so that the bits are the same.
void update_row_wise(const update_constants<float> c, std::span<float* const> rows, const float* gradients,
                     std::size_t width) {
  constexpr std::size_t sums = 8;
  std::vector<float> room((width + sums - 1) / sums * sums);
  float* const gradient = room.data();
  each_row(rows, gradients, width, width + 1, [&](float* row, const float* slope) HWY_ATTR {
    sweep<float>(width, [&](auto tag, std::size_t i) HWY_ATTR {
      hn::StoreU(gradient_of(broadcast(tag, c), hn::LoadU(tag, slope + i), hn::LoadU(tag, row + i)), tag,
                 gradient + i);
    });
    const hn::CappedTag<float, sums> some;
    std::array<float, sums> squares{};
    for (std::size_t lane = 0; lane < sums; lane += hn::Lanes(some)) {
      auto sum = hn::Zero(some);
      for (std::size_t i = lane; i < room.size(); i += sums) {
        sum = sum + (hn::LoadU(some, gradient + i) * hn::LoadU(some, gradient + i));
      }
      hn::StoreU(sum, some, squares.data() + lane);
    }
    const float total = ((squares[0] + squares[1]) + (squares[2] + squares[3])) +
                        ((squares[4] + squares[5]) + (squares[6] + squares[7]));
    row[width] += total / static_cast<float>(width);
    const float rate = c.rate / (std::sqrt(row[width]) + c.epsilon);
    sweep<float>(width, [&](auto tag, std::size_t i) HWY_ATTR {
      hn::StoreU(hn::LoadU(tag, row + i) - (hn::Set(tag, rate) * hn::LoadU(tag, gradient + i)), tag, row + i);
    });
  });
}

void update_listed_rows(const row_update& work, std::span<float* const> rows, const float* gradients,
                        std::size_t width) {
  using enum update_rule;
  constexpr std::array rules{update_each_row<sgd>,     update_each_row<momentum>, update_each_row<nesterov>,
                             update_each_row<adagrad>, update_each_row<adadelta>, update_each_row<rmsprop>,
                             update_each_row<adam>,    update_each_row<adamw>};
  (work.is_row_wise ? update_row_wise : rules.at(static_cast<std::size_t>(work.rule)))(work.constants, rows,
                                                                                       gradients, width);
}

bool all_finite_range(const float* values, std::size_t count) {
  constexpr std::uint32_t infinity = 0x7F80'0000;
  std::uint32_t largest = 0;
  for (std::size_t i = 0; i < count; ++i) {
    largest = std::max(largest, std::bit_cast<std::uint32_t>(values[i]) & infinity);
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

HWY_EXPORT(update_floats);
HWY_EXPORT(update_doubles);
HWY_EXPORT(update_listed_rows);
HWY_EXPORT(all_finite_range);
HWY_EXPORT(target);

void update(const weight_update<float>& work, std::int64_t first, std::int64_t count) {
  const ieee_mode mode;
  HWY_DYNAMIC_DISPATCH(update_floats)(work, first, first + count);
}

void update(const weight_update<double>& work, std::int64_t first, std::int64_t count) {
  const ieee_mode mode;
  HWY_DYNAMIC_DISPATCH(update_doubles)(work, first, first + count);
}

void update_rows(const row_update& work, std::span<float* const> rows, const float* gradients,
                 std::size_t width) {
  const ieee_mode mode;
  HWY_DYNAMIC_DISPATCH(update_listed_rows)(work, rows, gradients, width);
}

bool all_finite(std::span<const float> values) {
  return HWY_DYNAMIC_DISPATCH(all_finite_range)(values.data(), values.size());
}

std::int64_t find_non_finite(element_type type, const std::byte* values, std::int64_t count) {
  return visit(type, [&]<class T>(T) {
    const std::span all{reinterpret_cast<const T*>(values), static_cast<std::size_t>(count)};
    if constexpr (std::same_as<T, float>) {
      if (all_finite(all)) {
        return count;
      }
    }
    const auto is_bad = [](T value) { return !std::isfinite(convert<double>(value)); };
    return is_float(type) ? std::int64_t{std::ranges::find_if(all, is_bad) - all.begin()} : count;
  });
}

std::string_view instruction_set() {
  const std::string_view name = hwy::TargetName(HWY_DYNAMIC_DISPATCH(target)());
  return name.starts_with("AVX3") ? "AVX-512" : name;
}

}  // namespace troupe::cpu
#endif
