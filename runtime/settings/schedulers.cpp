#include <troupe/messages/hashing/mix.hpp>
#include <troupe/runtime/links/address.hpp>
#include <troupe/runtime/settings/schedulers.hpp>

#include <algorithm>
#include <array>
#include <charconv>

namespace troupe {
namespace {

/// The names of one launcher's variables.
struct scheduler {
  std::string_view sign;  ///< Set by it alone. Empty if `rank` is.
  std::string_view rank;
  std::string_view size;
  std::string_view local_rank;
  std::string_view local_size;
  std::string_view hosts;               ///< A list whose first has rank 0.
  std::array<std::string_view, 3> job;  ///< Together, they differ between its jobs.
};

/// Those that others start come first: srun may start torchrun, and each may start `troupe run`.
constexpr std::array schedulers{
    scheduler{.rank = "TROUPE_RANK", .size = "TROUPE_SIZE", .local_rank = "TROUPE_LOCAL_RANK"},
    scheduler{.sign = "MASTER_ADDR",
              .rank = "RANK",
              .size = "WORLD_SIZE",
              .local_rank = "LOCAL_RANK",
              .local_size = "LOCAL_WORLD_SIZE",
              .hosts = "MASTER_ADDR",
              .job = {"MASTER_PORT", "TORCHELASTIC_RUN_ID"}},
    scheduler{.rank = "OMPI_COMM_WORLD_RANK",
              .size = "OMPI_COMM_WORLD_SIZE",
              .local_rank = "OMPI_COMM_WORLD_LOCAL_RANK",
              .local_size = "OMPI_COMM_WORLD_LOCAL_SIZE",
              .hosts = "SLURM_JOB_NODELIST",
              .job = {"PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"}},
    // MPICH names neither its job nor its hosts.
    scheduler{
        .sign = "MPI_LOCALNRANKS", .rank = "PMI_RANK", .size = "PMI_SIZE", .local_rank = "MPI_LOCALRANKID"},
    // A batch script has SLURM_PROCID too, but is no step.
    scheduler{.sign = "SLURM_STEP_NUM_TASKS",
              .rank = "SLURM_PROCID",
              .size = "SLURM_STEP_NUM_TASKS",
              .local_rank = "SLURM_LOCALID",
              .local_size = "SLURM_STEP_TASKS_PER_NODE",
              .hosts = "SLURM_STEP_NODELIST",
              .job = {"SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID"}},
    // A Kubernetes Indexed Job tells a pod nothing but its index.
    scheduler{.rank = "JOB_COMPLETION_INDEX", .size = "TROUPE_SIZE"}};

/// Below the ports that the kernel hands out, Kubernetes's node ports, and torchrun's 29400 and 29500.
constexpr std::uint64_t first_derived_port = 20000;
constexpr std::uint64_t derived_ports = 7000;

int count_in(const named_values& variables, std::string_view name, std::string_view because) {
  const std::string digits = value_of(variables, name);
  if (digits.empty()) {
    refuse("{} is not set, though {} is", name, because);
  }
  int value = -1;
  if (std::from_chars(digits.data(), digits.data() + digits.size(), value).ptr !=
          digits.data() + digits.size() ||
      value < 0) {
    refuse("{} is '{}', which is not a count", name, digits);
  }
  return value;
}

/// Empty if the launcher does not say.
std::string derive_address(const scheduler& launcher, const named_values& variables,
                           const job_settings& job) {
  const bool on_one_host = value_of(variables, launcher.local_size) == std::to_string(job.size);
  const std::string hosts = value_of(variables, launcher.hosts);
  if (!on_one_host && hosts.empty()) {
    return {};
  }
  std::uint64_t hash = 0;
  for (const char letter : job.id) {
    hash = mix(hash, static_cast<unsigned char>(letter));
  }
  const bool is_ipv6 = hosts.find(':') != std::string::npos;
  const std::string host = is_ipv6 ? hosts : first_host(hosts);
  return make_address(on_one_host ? "127.0.0.1" : host,
                      std::to_string(first_derived_port + (hash % derived_ports)));
}

}  // namespace

std::string first_host(std::string_view list) {
  std::string host;
  while (!list.empty() && list.front() != ',') {
    const bool is_range = list.front() == '[';
    const std::string_view part = list.substr(is_range ? 1 : 0);
    host += part.substr(0, part.find_first_of(is_range ? "-,]" : "[,"));
    const std::size_t end = is_range ? part.find(']') : part.find_first_of("[,");
    list = end == std::string_view::npos ? "" : part.substr(end + (is_range ? 1 : 0));
  }
  return host;
}

void place_in_job(job_settings& job, const named_values& variables) {
  const auto is_set = [&](std::string_view name) { return !value_of(variables, name).empty(); };
  const auto* launcher = std::ranges::find_if(schedulers, [&](const scheduler& known) {
    return is_set(known.rank) && (known.sign.empty() || is_set(known.sign));
  });
  if (launcher == schedulers.end()) {
    for (const char* name : {"TROUPE_ADDRESS", "TROUPE_JOIN", "TROUPE_SIZE"}) {
      if (is_set(name)) {
        refuse("{} is set, but neither TROUPE_RANK nor a launcher gives this process a rank", name);
      }
    }
    return;
  }
  job.rank = count_in(variables, launcher->rank, launcher->sign);
  job.size = count_in(variables, launcher->size, launcher->rank);
  if (job.rank >= job.size) {
    refuse("{} is {}, which is not below {}, {}", launcher->rank, job.rank, launcher->size, job.size);
  }
  if (is_set(launcher->local_rank)) {
    job.local_rank = count_in(variables, launcher->local_rank, launcher->rank);
  }
  job.id = value_of(variables, "TROUPE_JOB");
  if (job.id.empty()) {
    for (const std::string_view name : launcher->job) {
      job.id += is_set(name) ? (job.id.empty() ? "" : ".") + value_of(variables, name) : "";
    }
    job.id = job.id.empty() ? "unnamed" : job.id;
  }

  if (is_set("TROUPE_JOIN") && is_set("TROUPE_ADDRESS")) {
    refuse("TROUPE_JOIN names a launcher as the job's head, and TROUPE_ADDRESS rank 0; set only one");
  }
  const char* pointer = is_set("TROUPE_JOIN") ? "TROUPE_JOIN" : "TROUPE_ADDRESS";
  if (!is_set(pointer) && job.size == 1) {
    return;
  }
  job.address = is_set(pointer) ? value_of(variables, pointer) : derive_address(*launcher, variables, job);
  if (job.address.empty()) {
    refuse(
        "{} is set, but nothing says where rank 0 runs; set TROUPE_ADDRESS to its HOST:PORT in every process",
        launcher->rank);
  }
  explain_failure([pointer] { return pointer; }, [&] { check_address(job.address); });
  job.head = false;
  job.holds_head = job.rank == 0 && !is_set("TROUPE_JOIN");
  job.has_launcher = is_set("TROUPE_JOIN") && is_set("TROUPE_LAUNCHER");
}

}  // namespace troupe
