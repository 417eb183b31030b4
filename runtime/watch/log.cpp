#include <troupe/messages/text/spelling.hpp>
#include <troupe/runtime/watch/log.hpp>

#include <fmt/chrono.h>
#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <cstdio>

namespace troupe {

void write_log(log_level level, int rank, std::string_view actor, std::string_view text) {
  using std::chrono::system_clock;
  const system_clock::time_point now = system_clock::now();
  std::string line = fmt::format(
      "{:%T}.{:03} troupe {} [{}{}{}] {}", fmt::localtime(system_clock::to_time_t(now)),
      now.time_since_epoch() / std::chrono::milliseconds{1} % 1000,
      log_level_names.at(static_cast<std::size_t>(level)),
      rank < 0 ? "launcher" : fmt::format("rank {}", rank), actor.empty() ? "" : ", ", actor, text);
  std::ranges::replace(line, '\n', ' ');
  line = printable(line) + '\n';
  std::ignore = std::fwrite(line.data(), 1, line.size(), stderr);  // A full or closed log stops no job.
}

}  // namespace troupe
