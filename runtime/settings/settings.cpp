#include <troupe/messages/text/spelling.hpp>
#include <troupe/runtime/links/address.hpp>
#include <troupe/runtime/settings/schedulers.hpp>
#include <troupe/runtime/settings/secret.hpp>
#include <troupe/runtime/settings/settings.hpp>
#include <troupe/runtime/watch/log.hpp>

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cmath>

namespace troupe {
namespace {

constexpr std::array<std::string_view, 3> lane_names{"auto", "shm", "tcp"};
constexpr std::array<std::string_view, 2> switch_values{"0", "1"};
constexpr std::array<std::string_view, 3> nccl_values{"auto", "on", "off"};

/// The variables that are no settings. All but the first and the last are read by `place_in_job`.
constexpr std::array other_variables{"TROUPE_TOKEN",      "TROUPE_ADDRESS",  "TROUPE_JOIN",
                                     "TROUPE_JOB",        "TROUPE_RANK",     "TROUPE_SIZE",
                                     "TROUPE_LOCAL_RANK", "TROUPE_LAUNCHER", "TROUPE_SEED"};

template <class Choice>
Choice parse_choice(std::string_view what, std::span<const std::string_view> names, const std::string& name) {
  const auto found = std::ranges::find(names, name);
  if (found == names.end()) {
    refuse("unknown {0} '{1}'; the {0}s are {2}", what, name, fmt::join(names, ", "));
  }
  return static_cast<Choice>(found - names.begin());
}

template <class Number>
bool parse_number(std::string_view text, Number& value) {
  const auto [end, mistake] = std::from_chars(text.data(), text.data() + text.size(), value);
  return mistake == std::errc{} && end == text.data() + text.size();
}

duration parse_seconds(const std::string& text) {
  double seconds = 0;
  if (!parse_number(text, seconds)) {
    refuse("'{}' is not a number of seconds", text);
  }
  if (std::isnan(seconds) || seconds < 0.1 || seconds > 1e6) {
    refuse("{} is not from 0.1 to 1000000 seconds", text);
  }
  return std::chrono::round<duration>(std::chrono::duration<double>{seconds});
}

port_range parse_ports(std::string_view text) {
  const std::size_t dash = text.find('-');
  port_range ports;
  if (!parse_number(text.substr(0, dash), ports.first) ||
      !parse_number(dash == std::string_view::npos ? text : text.substr(dash + 1), ports.last) ||
      ports.first == 0 || ports.first > ports.last) {
    refuse("'{}' is not FIRST-LAST, from 1 to 65535", text);
  }
  return ports;
}

int parse_lane_threads(const std::string& text) {
  int threads = 0;
  if (!parse_number(text, threads) || threads < 1 || threads > max_lane_threads) {
    refuse("'{}' is not a number of threads from 1 to {}", text, max_lane_threads);
  }
  return threads;
}

constexpr std::array table{
    setting{"--token-file", "FILE", "Holds the job's secret [default: troupe/token in the config folder]",
            [](job_settings& job, const std::string& value) { job.secret_file = value; }},
    setting{"--tls", "DIR", "Demand certificates on all links: the ca.crt, tls.crt and tls.key there",
            [](job_settings& job, const std::string& value) { job.tls = std::filesystem::absolute(value); }},
    setting{"--plain-text", "", "Do not encrypt links between hosts; every host must say so",
            [](job_settings& job, const std::string& value) {
              job.plain_text = parse_choice<bool>("value", switch_values, value);
            }},
    setting{"--ports", "FIRST-LAST", "Where this host's processes listen, one each [default: any free ones]",
            [](job_settings& job, const std::string& value) { job.ports = parse_ports(value); }},
    setting{"--lane", "LANE", "How arrays travel: auto, shm or tcp [default: auto]",
            [](job_settings& job, const std::string& value) {
              job.lane =
                  value == "caf" ? lane_choice::caf : parse_choice<lane_choice>("lane", lane_names, value);
            }},
    setting{
        "--lane-threads", "N",
        "Threads that move a process's bytes over TCP [default: half its cores, up to 8]",
        [](job_settings& job, const std::string& value) { job.lane_threads = parse_lane_threads(value); }},
    setting{"--nccl", "WHEN", "Link GPUs through NCCL: on, off, or auto for where nothing is encrypted",
            [](job_settings& job, const std::string& value) {
              job.nccl = parse_choice<nccl_choice>("value", nccl_values, value);
            }},
    setting{"--connect-timeout", "SECONDS", "How long to try an address where nobody listens [default: 60]",
            [](job_settings& job, const std::string& value) { job.connect_timeout = parse_seconds(value); }},
    setting{"--failure-timeout", "SECONDS",
            "How long a process may be silent before it is dropped [default: 10]",
            [](job_settings& job, const std::string& value) { job.failure_timeout = parse_seconds(value); }},
    setting{"--metrics", "HOST:PORT", "Serve the job's Prometheus metrics there",
            [](job_settings& job, const std::string& value) {
              check_address(value);
              job.metrics = value;
            }},
    setting{"--trace", "FILE", "Write a timeline of all nodes, for Perfetto",
            [](job_settings& job, const std::string& value) { job.trace = value; }},
    setting{"--log", "LEVEL", "The least that is logged: debug, info, warning or error [default: warning]",
            [](job_settings& job, const std::string& value) {
              job.log = parse_choice<log_level>("level", log_level_names, value);
            }}};

/// Kubernetes sets these in every pod for a service whose name starts with "troupe".
bool describes_a_service(std::string_view name, std::string_view value) {
  const auto has = [name](std::string_view part) { return name.find(part) != std::string_view::npos; };
  return has("_SERVICE_HOST") || has("_SERVICE_PORT") || (has("_PORT_") && (has("_TCP") || has("_UDP"))) ||
         (name.ends_with("_PORT") && value.find("://") != std::string_view::npos);
}

void check_known(const named_values& variables) {
  std::vector<std::string> known(other_variables.begin(), other_variables.end());
  std::ranges::transform(table, std::back_inserter(known), &setting::variable);
  for (const auto& [name, value] : variables) {
    if (name.starts_with("TROUPE_") && !value.empty() && std::ranges::count(known, name) == 0 &&
        !describes_a_service(name, value)) {
      refuse("the variable {} is unknown{}", name, suggest(name, known));
    }
  }
}

/// Applies each setting that has a value under the name that `name_of` gives it.
template <class Name>
void apply_all(job_settings& job, const named_values& values, Name name_of, const std::string& secret) {
  const std::filesystem::path earlier_file = std::exchange(job.secret_file, {});
  for (const setting& entry : table) {
    std::string name{std::invoke(name_of, entry)};
    if (const std::string value = value_of(values, name); !value.empty()) {
      explain_failure([&] { return name; }, [&] { entry.apply(job, value); });
    }
  }
  if (!secret.empty() && !job.secret_file.empty()) {
    refuse("the secret is given twice: as such, and as the file {}", job.secret_file.string());
  }
  if (!secret.empty() || !job.secret_file.empty()) {
    job.secret = secret.empty() ? "" : trim_secret(secret);
  } else {
    job.secret_file = earlier_file;
  }
}

template <class Name>
job_settings read_both(const named_values& variables, const named_values& given, Name name_of,
                       const std::string& secret) {
  check_known(variables);
  job_settings job;
  apply_all(job, variables, &setting::variable, value_of(variables, "TROUPE_TOKEN"));
  apply_all(job, given, name_of, secret);
  if (job.plain_text && !job.tls.empty()) {
    refuse("--plain-text and --tls exclude each other, as do their variables and options");
  }
  if (!job.secret_file.empty()) {
    job.secret = read_secret(job.secret_file);
  }
  job.in_kubernetes = variables.contains("KUBERNETES_SERVICE_HOST");
  return job;
}

}  // namespace

std::string setting::option() const {
  std::string name{flag.substr(2)};
  std::ranges::replace(name, '-', '_');
  return name;
}

std::string setting::variable() const {
  std::string name = "troupe_" + option();
  std::ranges::transform(name, name.begin(),
                         [](char letter) { return static_cast<char>(std::toupper(letter)); });
  return name;
}

std::span<const setting> all_settings() {
  return table;
}

named_values process_variables() {
  named_values variables;
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    const std::string_view pair = *entry;
    if (const std::size_t sign = pair.find('='); sign != std::string_view::npos) {
      variables.emplace(pair.substr(0, sign), pair.substr(sign + 1));
    }
  }
  return variables;
}

job_settings read_settings(const named_values& variables, const named_values& flags) {
  return read_both(variables, flags, &setting::flag, "");
}

job_settings read_settings(const named_values& variables, const node_options& options) {
  const auto seconds = [](std::optional<duration> length) {
    return length ? fmt::format("{}", std::chrono::duration<double>{*length}.count()) : "";
  };
  // A node reads `lane` and `log` from its options itself, since they also hold in a simulation.
  const named_values given{
      {"token_file", options.token_file},
      {"tls", options.tls},
      {"plain_text", options.plain_text ? "1" : ""},
      {"nccl", options.nccl},
      {"lane_threads", options.lane_threads ? std::to_string(*options.lane_threads) : ""},
      {"ports", options.ports},
      {"connect_timeout", seconds(options.connect_timeout)},
      {"failure_timeout", seconds(options.failure_timeout)},
      {"metrics", options.metrics},
      {"trace", options.trace}};
  job_settings job = read_both(variables, given, &setting::option, options.token);
  place_in_job(job, variables);
  if (job.head) {
    job.address = options.listen;
  }
  return job;
}

std::vector<std::string> variables_for(const job_settings& job, const named_values& flags) {
  // The secret stays out of the environment if they can read it where this process has.
  std::error_code ignored;
  const std::filesystem::path file = std::filesystem::absolute(job.secret_file, ignored);
  const bool by_file = std::filesystem::is_regular_file(file, ignored) &&
                       !file.string().starts_with("/dev/") && !file.string().starts_with("/proc/");
  named_values all{{"TROUPE_JOIN", job.address},
                   {"TROUPE_ADDRESS", ""},
                   {"TROUPE_LAUNCHER", "1"},
                   {"TROUPE_JOB", job.id},
                   {"TROUPE_RANK", std::to_string(job.rank)},
                   {"TROUPE_SIZE", std::to_string(job.size)},
                   {"TROUPE_LOCAL_RANK", std::to_string(job.local_rank.value_or(0))},
                   {"TROUPE_TOKEN", by_file ? "" : job.secret},
                   {"TROUPE_TOKEN_FILE", by_file ? file.string() : ""},
                   {"TROUPE_TLS", job.tls.string()}};
  for (const setting& entry : table) {
    if (const auto given = flags.find(entry.flag); given != flags.end()) {
      all.emplace(entry.variable(), given->second);
    }
  }
  std::vector<std::string> pairs;
  std::ranges::transform(all, std::back_inserter(pairs),
                         [](const auto& entry) { return entry.first + "=" + entry.second; });
  return pairs;
}

}  // namespace troupe
