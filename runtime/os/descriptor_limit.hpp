#pragma once

#include <fmt/format.h>
#include <sys/resource.h>

#include <algorithm>
#include <string>

namespace troupe {

/// Raises this process's soft limit on descriptors to what a job of that many ranks needs, beside the usual
/// 1,024. Gives a warning if the hard limit is too low, and else nothing.
inline std::string allow_links(int ranks) {
  constexpr int few = 16;                          // Up to here it stays within what `select` can take.
  const rlim_t needed = 32 + (rlim_t{8} * ranks);  // A link holds up to three, and more while it opens.
  rlimit limit{RLIM_INFINITY, RLIM_INFINITY};
  if (getrlimit(RLIMIT_NOFILE, &limit) == 0) {
    limit.rlim_cur = std::min(limit.rlim_max, std::max(limit.rlim_cur, 1024 + (ranks > few ? needed : 0)));
    setrlimit(RLIMIT_NOFILE, &limit);
  }
  return limit.rlim_cur >= needed
             ? ""
             : fmt::format("the hard limit on open files (ulimit -Hn) is {}, and this job may need {}",
                           limit.rlim_cur, needed);
}

}  // namespace troupe
