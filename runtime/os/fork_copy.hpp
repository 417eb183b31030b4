#pragma once

// A forked child would share mapped files with its parent. So the parent copies their bytes before the fork,
// and the child moves the copy to their address.

#include <sys/mman.h>

#include <cstddef>
#include <span>

namespace troupe {

/// Zeros, as many as `shared` has bytes. Null if there is no memory.
[[nodiscard]] inline void* allocate_fork_copy(std::span<const std::byte> shared) {
  void* made = mmap(nullptr, shared.size(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return made != MAP_FAILED ? made : nullptr;
}

/// With no copy, touching `shared` becomes a fault, which beats a wrong value.
inline void move_fork_copy(void* copy, std::span<std::byte> shared) {
  if (copy == nullptr || mremap(copy, shared.size(), shared.size(), MREMAP_MAYMOVE | MREMAP_FIXED,
                                shared.data()) == MAP_FAILED) {
    mprotect(shared.data(), shared.size(), PROT_NONE);
  }
}

}  // namespace troupe
