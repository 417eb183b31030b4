#include <troupe/cli/launch/job_output.hpp>

#include <algorithm>
#include <climits>

namespace troupe::cli {

void job_output::put(int file, std::string_view text) {
  while (!text.empty() && !broken_.contains(file)) {
    const auto room = children_.await_room(
        file, hurries_ ? std::optional<duration>{std::chrono::seconds{1}} : std::nullopt);
    if (const auto* signal = std::get_if<own_signal>(&room)) {
      on_signal_(*signal);
    } else if (std::holds_alternative<std::monostate>(room)) {
      broken_.emplace(file, ETIMEDOUT);
    } else if (const ssize_t count = write(file, text.data(), std::min<std::size_t>(text.size(), PIPE_BUF));
               count >= 0) {
      text.remove_prefix(count);
    } else if (errno != EAGAIN && errno != EINTR) {
      broken_.emplace(file, errno);
    }
  }
}

void job_output::check() const {
  if (!broken_.empty()) {
    throw system_failure("writing the job's output", broken_.begin()->second);
  }
}

}  // namespace troupe::cli
