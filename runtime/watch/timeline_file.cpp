#include <troupe/runtime/membership/member.hpp>
#include <troupe/runtime/watch/timeline_file.hpp>

#include <fcntl.h>
#include <nlohmann/json.hpp>

#include <iterator>

namespace troupe {
namespace {

constexpr std::string_view closing = "\n]}\n";

std::string json_string(const std::string& text) {
  return nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

/// Exact, where a double would lose the nanoseconds.
std::string as_microseconds(std::int64_t nanoseconds) {
  const std::int64_t whole = std::max<std::int64_t>(nanoseconds, 0);
  return fmt::format("{}.{:03}", whole / 1000, whole % 1000);
}

}  // namespace

timeline_file::timeline_file(std::filesystem::path path, time_point start)
    : path_{std::move(path)},
      start_{start},
      file_{open(path_.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC | O_NONBLOCK, 0666)} {
  try {
    checked(file_.get(), "writing the timeline to " + path_.string());
    write(R"({"displayTimeUnit":"ms","traceEvents":[)");
  } catch (const error& failure) {
    refuse("{}", failure.what());
  }
}

void timeline_file::append(const proto::TimelinePart& part) {
  const std::lock_guard lock{mutex_};
  std::string text;
  const auto out = std::back_inserter(text);
  const auto [entry, is_new] =
      processes_.try_emplace(part.member().node(), process{static_cast<int>(processes_.size()) + 1});
  process& owner = entry->second;
  if (is_new) {
    fmt::format_to(out, R"({}{{"ph":"M","pid":{},"name":"process_name","args":{{"name":{}}}}})",
                   owner.id == 1 ? "\n" : ",\n", owner.id, json_string(to_string(part.member())));
    fmt::format_to(out, R"({}{{"ph":"M","pid":{},"name":"process_sort_index","args":{{"sort_index":{}}}}})",
                   ",\n", owner.id, part.member().rank());
  }
  for (const proto::TimelinePart::Span& span : part.spans()) {
    const auto [row, is_new_row] = owner.rows.try_emplace(span.row(), rows_ + 1);
    if (is_new_row) {
      fmt::format_to(out, R"({}{{"ph":"M","pid":{},"tid":{},"name":"thread_name","args":{{"name":{}}}}})",
                     ",\n", owner.id, ++rows_, json_string(span.row()));
    }
    fmt::format_to(out, R"({}{{"ph":"X","pid":{},"tid":{},"name":{},"ts":{},"dur":{}{}}})", ",\n", owner.id,
                   row->second, json_string(span.name()),
                   as_microseconds(span.start() + part.clock_offset() - start_.time_since_epoch().count()),
                   as_microseconds(span.length()),
                   span.has_number() ? fmt::format(R"(,"args":{{"number":{}}})", span.number()) : "");
  }
  write(std::move(text));
}

void timeline_file::write(std::string text) {
  if (size_ + std::ssize(text) > max_bytes) {
    fail(errc::out_of_memory, "{} has reached {} MiB", path_.string(), max_bytes >> 20);
  }
  text += closing;
  for (std::string_view rest = text; !rest.empty();) {
    const ssize_t count = pwrite(file_.get(), rest.data(), rest.size(), size_ + (rest.data() - text.data()));
    if (count < 0) {
      const int cause = errno;
      // What was whole before stays so.
      std::ignore = pwrite(file_.get(), closing.data(), closing.size(), size_);
      std::ignore = ftruncate(file_.get(), size_ + std::ssize(closing));
      throw system_failure("writing the timeline to " + path_.string(), cause);
    }
    rest.remove_prefix(count);
  }
  size_ += std::ssize(text) - std::ssize(closing);
}

}  // namespace troupe
