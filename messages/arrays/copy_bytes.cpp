#include <troupe/messages/arrays/copy_bytes.hpp>

#include <hwy/cache_control.h>

#include <cstring>

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "troupe/messages/arrays/copy_bytes.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace troupe::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

/// `count` is at least a vector's size.
void copy_vectors(std::uint8_t* HWY_RESTRICT target, const std::uint8_t* HWY_RESTRICT source,
                  std::size_t count) {
  const hn::ScalableTag<std::uint8_t> tag;
  const std::size_t step = hn::Lanes(tag);
  const auto copy_at = [&](std::size_t at)
                           HWY_ATTR { hn::StoreU(hn::LoadU(tag, source + at), tag, target + at); };
  copy_at(0);
  std::size_t at = step - (reinterpret_cast<std::uintptr_t>(target) % step);
  if (count >= streaming_size) {
    for (; at + step <= count; at += step) {
      hn::Stream(hn::LoadU(tag, source + at), tag, target + at);
    }
    hwy::FlushStream();
  }
  for (; at + (2 * step) <= count; at += 2 * step) {
    const auto first = hn::LoadU(tag, source + at);
    const auto second = hn::LoadU(tag, source + at + step);
    hn::Store(first, tag, target + at);
    hn::Store(second, tag, target + at + step);
  }
  if (at + step <= count) {
    copy_at(at);
  }
  copy_at(count - step);
}

}  // namespace
}  // namespace troupe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace troupe {

HWY_EXPORT(copy_vectors);

void copy_bytes(std::byte* target, const std::byte* source, std::size_t count) noexcept {
  if (count >= 2048) {
    HWY_DYNAMIC_DISPATCH(copy_vectors)(reinterpret_cast<std::uint8_t*>(target),
                                       reinterpret_cast<const std::uint8_t*>(source), count);
  } else if (count > 0) {
    std::memcpy(target, source, count);
  }
}

}  // namespace troupe
#endif
