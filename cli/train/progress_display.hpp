#pragma once

#include <troupe/cli/train/train.pb.h>

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace troupe::cli {

struct job_outline {
  std::string address;
  std::string data;
  std::int64_t samples;
  std::int64_t weights;
  std::int64_t epochs;
  int trainers;
  std::vector<int> pids;  ///< By rank. The trainers come first.
};

/// What `troupe train` shows on standard output. Every line is flushed at once.
class progress_display {
public:
  /// JSON lines; or else plain lines, with a progress bar under them on a terminal.
  [[nodiscard]] static std::unique_ptr<progress_display> make(bool json);

  virtual ~progress_display() = default;

  virtual void start(const job_outline& job, const proto::TrainReport& report) = 0;
  virtual void resumed(std::int64_t /*step*/, int /*trainers*/) {}
  virtual void checkpoint(const proto::TrainReport& report) = 0;
  virtual void progress(const proto::TrainReport& /*report*/) {}
  virtual void epoch(const proto::TrainReport& report) = 0;
  virtual void lost(int /*rank*/, const std::string& /*reason*/) {}
  virtual void done(const proto::TrainReport& report, const std::string& weights_sha256) = 0;
};

}  // namespace troupe::cli
