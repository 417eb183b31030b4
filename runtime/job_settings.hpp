#pragma once

// How a process learns which job it belongs to. This is the one place that reads TROUPE_* variables.

#include <troupe/runtime/node.hpp>

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace troupe {

inline constexpr int launcher_rank = -1;

/// The defaults describe a job of one.
struct job_settings {
  std::string address;  ///< Where the head listens. Empty in a job of one.
  std::string secret;
  int rank = 0;
  int size = 1;
  bool head = true;  ///< Whether the membership actor lives here.
  lane_choice lane = lane_choice::automatic;
  duration failure_timeout = std::chrono::seconds{10};  ///< Only the head's counts. The others learn it.

  /// Reads the variables that `variables_for` writes. `lookup` gives null for one that is not set.
  [[nodiscard]] static job_settings from_variables(const std::function<const char*(const char*)>& lookup);

  /// NAME=VALUE for each variable that makes a process the member `member_rank` of this job.
  [[nodiscard]] std::vector<std::string> variables_for(int member_rank) const;
};

/// Reads "auto", "shm", "tcp" or "caf".
[[nodiscard]] lane_choice parse_lane(std::string_view name);

/// The secret that the user has set for the job, if any.
[[nodiscard]] std::optional<std::string> secret_from_environment();

}  // namespace troupe
