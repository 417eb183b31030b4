#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <memory>

namespace troupe {

inline constexpr std::size_t huge_page = std::size_t{2} << 20;

/// Asks the system to back the whole huge pages within this memory with such. It may decline.
inline void prefer_huge_pages(void* start, std::size_t bytes) noexcept {
  if (std::align(huge_page, huge_page, start, bytes) != nullptr) {
    madvise(start, bytes / huge_page * huge_page, MADV_HUGEPAGE);
  }
}

}  // namespace troupe
