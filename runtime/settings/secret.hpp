#pragma once

#include <troupe/runtime/settings/job_settings.hpp>

#include <filesystem>
#include <string>
#include <string_view>

namespace troupe {

class environment;

/// Without what editors and shells add around it. Throws if nothing is left.
[[nodiscard]] std::string trim_secret(std::string_view text);

[[nodiscard]] std::string read_secret(const std::filesystem::path& file);

/// If `job` has no secret, gives it the user's own: troupe/token in their config folder, made on first use.
void ensure_secret(job_settings& job);

/// The same for a job on one host, which can do with a random one: only `troupe status` would miss the
/// user's.
void ensure_local_secret(job_settings& job, environment& home);

}  // namespace troupe
