#pragma once

#include <troupe/messages/schemas/status.pb.h>
#include <troupe/runtime/os/descriptor.hpp>
#include <troupe/runtime/time.hpp>

#include <filesystem>
#include <map>
#include <mutex>
#include <string>

namespace troupe {

/// A job's timeline in Chrome's trace format, with a process for each node. It is whole JSON after every
/// `append`, which any thread may call.
class timeline_file {
public:
  /// Viewers open little more.
  static constexpr std::int64_t max_bytes = std::int64_t{1} << 30;

  /// Times count from `start`, on the head's clock.
  timeline_file(std::filesystem::path path, time_point start);

  void append(const proto::TimelinePart& part);

private:
  struct process {
    int id;
    std::map<std::string, int> rows;
  };

  void write(std::string text);

  std::filesystem::path path_;
  time_point start_;
  descriptor file_;
  std::mutex mutex_;
  std::int64_t size_ = 0;  // Without the closing brackets.
  std::map<std::uint64_t, process> processes_;
  int rows_ = 0;  // Of all processes, since viewers take them for threads of one machine.
};

}  // namespace troupe
