#pragma once

// The one table of what flags, TROUPE_* variables and node options can set. docs/deploying.md lists it.

#include <troupe/runtime/settings/job_settings.hpp>

#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace troupe {

/// Values by name: of variables, flags or options. An empty one counts as not set.
using named_values = std::map<std::string, std::string, std::less<>>;

[[nodiscard]] inline std::string value_of(const named_values& values, std::string_view name) {
  const auto found = values.find(name);
  return found != values.end() ? found->second : "";
}

struct setting {
  std::string_view flag;  ///< With its dashes.
  std::string_view kind;  ///< Such as SECONDS. Empty for a flag with no value, whose variable is 0 or 1.
  std::string_view help;
  void (*apply)(job_settings& job, const std::string& value);

  /// For --failure-timeout these are TROUPE_FAILURE_TIMEOUT and failure_timeout.
  [[nodiscard]] std::string variable() const;
  [[nodiscard]] std::string option() const;
};

[[nodiscard]] std::span<const setting> all_settings();

[[nodiscard]] named_values process_variables();

/// A command's settings, where a flag overrides a variable. Throws at a bad value or an unknown TROUPE_*.
[[nodiscard]] job_settings read_settings(const named_values& variables, const named_values& flags);

/// The same for a program, with its place in the job that the variables describe.
[[nodiscard]] job_settings read_settings(const named_values& variables, const node_options& options);

/// NAME=VALUE for each variable that makes a process the member `job.rank` of a launcher's job, and that
/// passes on the launcher's `flags`.
[[nodiscard]] std::vector<std::string> variables_for(const job_settings& job, const named_values& flags);

}  // namespace troupe
