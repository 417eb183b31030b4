#pragma once

#include <cstddef>

namespace troupe {

/// `memcpy` for memory that is in a cache, this core's or another's. From 2 KiB on, glibc uses `rep movsb`,
/// which on AMD's cores is several times slower when source and target differ a little in their page offsets.
void copy_bytes(std::byte* target, const std::byte* source, std::size_t count) noexcept;

/// Fetches a cache line that is about to be written, and takes it from other cores.
inline void prefetch_for_writing(const void* address) noexcept {
#if defined(__x86_64__)
  asm("prefetchw (%0)" : : "r"(address));  // The builtin would fetch it for reading, without -mprfchw.
#else
  __builtin_prefetch(address, 1);
#endif
}

}  // namespace troupe
