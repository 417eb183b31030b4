#pragma once

#include <troupe/runtime/settings/settings.hpp>

#include <string>
#include <string_view>

namespace troupe {

/// Fills in the rank, the size, the job's id and the way to its head, from the variables of whichever
/// launcher started this process. With none, `job` stays a job of one. Throws if they tell half a story.
void place_in_job(job_settings& job, const named_values& variables);

/// The first host of a list in Slurm's form, such as "gpu03" of "gpu[03-06,09],cpu1".
[[nodiscard]] std::string first_host(std::string_view list);

}  // namespace troupe
