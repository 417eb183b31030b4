#pragma once

#include <troupe/cli/launch/child_processes.hpp>

#include <functional>
#include <map>
#include <string_view>

namespace troupe::cli {

/// A launcher's standard output and error. Signals are still acted on while the reader stalls.
class job_output {
public:
  job_output(child_processes& children, std::function<void(const own_signal&)> on_signal)
      : children_{children}, on_signal_{std::move(on_signal)} {}

  /// Once a write to `file` has failed, the rest is dropped.
  void put(int file, std::string_view text);

  /// The job is ending, so a reader that stalls gets only one more second.
  void hurry() noexcept { hurries_ = true; }

  /// Throws if a write has failed.
  void check() const;

private:
  child_processes& children_;
  std::function<void(const own_signal&)> on_signal_;
  bool hurries_ = false;
  std::map<int, int> broken_;  // Why, by descriptor.
};

}  // namespace troupe::cli
