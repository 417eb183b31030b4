#pragma once

#include <sys/types.h>

#include <vector>

namespace troupe::cli {

struct living_child {
  pid_t pid;
  bool ignores_signal;
};

/// The children of this process that are in its session and have not ended, with those that it has adopted.
[[nodiscard]] std::vector<living_child> list_children(int signal);

}  // namespace troupe::cli
