#pragma once

#include <cstddef>

namespace troupe {

/// `memcpy` for memory that is in a cache, this core's or another's. From 2 KiB on, glibc uses `rep movsb`,
/// which on AMD's cores is several times slower when source and target differ a little in their page offsets.
/// From `streaming_size` on it writes past the caches.
void copy_bytes(std::byte* target, const std::byte* source, std::size_t count) noexcept;

/// From this size on, data that is written once would only push everything else out of the caches.
inline constexpr std::size_t streaming_size = std::size_t{16} << 20;

/// Fetches the first `count` bytes at `start`.
inline void prefetch(const void* start, std::size_t count) noexcept {
  for (std::size_t at = 0; at < count; at += 64) {
    __builtin_prefetch(static_cast<const std::byte*>(start) + at);
    asm volatile("");  // g++ drops the calls to a function that does nothing but prefetch.
  }
}

/// Fetches a cache line that is about to be written, and takes it from other cores.
inline void prefetch_for_writing(const void* address) noexcept {
#if defined(__x86_64__)
  asm("prefetchw (%0)" : : "r"(address));  // The builtin would fetch it for reading, without -mprfchw.
#else
  __builtin_prefetch(address, 1);
#endif
}

}  // namespace troupe
