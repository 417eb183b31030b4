// Casts. Those from and to float32 are compiled for each instruction set; the rest are rare, and compiled
// once.

#include <troupe/kernels/arithmetic/convert.hpp>
#include <troupe/kernels/cpu/ieee_mode.hpp>
#include <troupe/kernels/cpu/simd.hpp>

#include <cstring>

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "troupe/kernels/cpu/cast.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace troupe::cpu::HWY_NAMESPACE {
namespace {

template <class To, class From>
void convert_all(const std::byte* source, std::byte* target, std::int64_t count) {
  const auto* HWY_RESTRICT from = reinterpret_cast<const From*>(source);
  auto* HWY_RESTRICT to = reinterpret_cast<To*>(target);
  for (std::int64_t i = 0; i < count; ++i) {
    to[i] = convert<To>(from[i]);
  }
}

void cast_from_float(const std::byte* source, element_type to, std::byte* target, std::int64_t count) {
  visit(to, []<class To>(To) { return &convert_all<To, float>; })(source, target, count);
}

void cast_to_float(element_type from, const std::byte* source, std::byte* target, std::int64_t count) {
  visit(from, []<class From>(From) { return &convert_all<float, From>; })(source, target, count);
}

}  // namespace
}  // namespace troupe::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace troupe::cpu {

HWY_EXPORT(cast_from_float);
HWY_EXPORT(cast_to_float);

void cast(element_type from, const std::byte* source, element_type to, std::byte* target,
          std::int64_t count) {
  if (count == 0) {
    return;
  }
  const ieee_mode mode;
  if (from == to) {
    std::memmove(target, source, count * size_of(from));
  } else if (from == element_type::float32) {
    HWY_DYNAMIC_DISPATCH(cast_from_float)(source, to, target, count);
  } else if (to == element_type::float32) {
    HWY_DYNAMIC_DISPATCH(cast_to_float)(from, source, target, count);
  } else {
    visit(from, [&]<class From>(From) {
      return visit(to, []<class To>(To) { return &HWY_STATIC_DISPATCH(convert_all)<To, From>; });
    })(source, target, count);
  }
}

}  // namespace troupe::cpu
#endif
