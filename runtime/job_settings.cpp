#include <troupe/messages/fail.hpp>
#include <troupe/runtime/job_settings.hpp>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdlib>

namespace troupe {
namespace {

constexpr std::array<std::string_view, 4> lane_names{"auto", "shm", "tcp", "caf"};
constexpr const char* secret_variable = "TROUPE_TOKEN";

}  // namespace

lane_choice parse_lane(std::string_view name) {
  const auto* found = std::ranges::find(lane_names, name);
  if (found == lane_names.end()) {
    refuse("unknown lane '{}'; the lanes are {}", name, fmt::join(lane_names, ", "));
  }
  return static_cast<lane_choice>(found - lane_names.begin());
}

job_settings job_settings::from_variables(const std::function<const char*(const char*)>& lookup) {
  if (lookup("TROUPE_ADDRESS") == nullptr && lookup("TROUPE_RANK") == nullptr &&
      lookup("TROUPE_SIZE") == nullptr) {
    return {};
  }
  const auto text = [&](const char* name) {
    const char* value = lookup(name);
    if (value == nullptr || *value == '\0') {
      refuse("{} is not set, though other variables of a Troupe job are", name);
    }
    return std::string{value};
  };
  const auto number = [&](const char* name) {
    const std::string digits = text(name);
    int value = -1;
    if (std::from_chars(digits.data(), digits.data() + digits.size(), value).ptr !=
            digits.data() + digits.size() ||
        value < 0) {
      refuse("{} is '{}', which is not a count", name, digits);
    }
    return value;
  };
  job_settings job{
      .address = text("TROUPE_ADDRESS"),
      .secret = text(secret_variable),
      .rank = number("TROUPE_RANK"),
      .size = number("TROUPE_SIZE"),
      .head = false,
      .lane = lookup("TROUPE_LANE") != nullptr ? parse_lane(text("TROUPE_LANE")) : lane_choice::automatic};
  if (job.rank >= job.size) {
    refuse("TROUPE_RANK is {}, which is not below TROUPE_SIZE, {}", job.rank, job.size);
  }
  return job;
}

std::vector<std::string> job_settings::variables_for(int member_rank) const {
  return {fmt::format("TROUPE_ADDRESS={}", address), fmt::format("{}={}", secret_variable, secret),
          fmt::format("TROUPE_RANK={}", member_rank), fmt::format("TROUPE_SIZE={}", size),
          fmt::format("TROUPE_LANE={}", lane_names.at(static_cast<std::size_t>(lane)))};
}

std::optional<std::string> secret_from_environment() {
  const char* secret =
      std::getenv(secret_variable);  // NOLINT(concurrency-mt-unsafe): Troupe sets no variable.
  return secret != nullptr && *secret != '\0' ? std::optional<std::string>{secret} : std::nullopt;
}

}  // namespace troupe
