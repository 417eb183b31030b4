#pragma once

#include <sys/resource.h>

#include <algorithm>

namespace troupe {

/// Raises this process's soft limit on descriptors, usually 1,024, to what a job of that many ranks needs.
inline void allow_links(int ranks) {
  constexpr int few = 16;
  constexpr rlim_t for_each_rank = 8;  // A link holds up to three, and more while it opens.
  if (rlimit limit{}; ranks > few && getrlimit(RLIMIT_NOFILE, &limit) == 0) {
    limit.rlim_cur = std::min(limit.rlim_max, std::max(limit.rlim_cur, 1024 + (for_each_rank * ranks)));
    setrlimit(RLIMIT_NOFILE, &limit);
  }
}

}  // namespace troupe
