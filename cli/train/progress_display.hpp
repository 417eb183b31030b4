#pragma once

#include <troupe/cli/train/train.pb.h>
#include <troupe/messages/schemas/training.pb.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

namespace troupe::cli {

struct job_outline {
  std::string address;
  std::string access_flags;  ///< What `troupe status` needs beside it.
  std::string data;
  std::int64_t samples;
  std::int64_t weights;
  std::int64_t epochs;
  bool is_sync;
};

/// What `troupe train` shows on standard output. Every line is flushed at once.
class progress_display {
public:
  using writer = std::function<void(const std::string&)>;

  /// JSON lines; or else plain lines, with a progress bar under them on a terminal.
  [[nodiscard]] static std::unique_ptr<progress_display> make(bool json, writer write);

  virtual ~progress_display() = default;

  virtual void start(const job_outline& job, const proto::RunEvent& event) = 0;
  virtual void resumed(const proto::RunEvent& event) = 0;
  virtual void checkpoint(const proto::SavedCheckpoint& saved) = 0;
  virtual void progress(const proto::TrainReport& /*report*/) {}
  virtual void epoch(const proto::TrainReport& report) = 0;
  virtual void lost(int rank, const std::string& reason, bool has_left) = 0;
  virtual void joined(const proto::RunEvent::Seat& seat) = 0;
  virtual void waiting(const job_outline& job, int trainers) = 0;
  virtual void done(const proto::TrainReport& report) = 0;

  /// Takes the progress bar away, for a message on standard error.
  virtual void pause() {}

  /// The job is over, and not done. Standard error says so to people.
  virtual void failed(const std::string& /*reason*/) {}
};

}  // namespace troupe::cli
