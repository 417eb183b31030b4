#pragma once

#include <troupe/actors/training/director/director.hpp>
#include <troupe/cli/launch/job_output.hpp>
#include <troupe/cli/launch/launcher.hpp>
#include <troupe/cli/train/progress_display.hpp>
#include <troupe/messages/text/spelling.hpp>

#include <string>
#include <string_view>

namespace troupe::cli {

/// What the launcher of `troupe train` does about its signals. SIGTERM stops the run in good order, and so
/// does the first Ctrl-C if there is a checkpoint to write.
class stop_requests {
public:
  stop_requests(launcher& job, bool saves) : job_{job}, saves_{saves} {}

  /// Throws if the job is to end at once.
  void take(const own_signal& signal) {
    const bool is_first_interrupt = signal.number == SIGINT && saves_ && signal_ != SIGINT;
    signal_ = signal.number;
    output_.hurry();
    if (signal_ != SIGTERM && !is_first_interrupt) {
      is_urgent_ = true;
      fail(errc::cancelled, "the job was interrupted");
    }
    job_.terminate();
    if (is_first_interrupt) {
      output_.put(STDERR_FILENO, signal.from_terminal ? "\n" : "");  // After the ^C, or the progress bar.
      say(saving_at_interrupt);
    }
  }

  /// The last one, or 0.
  [[nodiscard]] int signal() const noexcept { return signal_; }

  [[noreturn]] void die(progress_display& display, const error& cause) {
    std::ignore = detail::attempt([&] {
      display.pause();
      display.failed(cause.what());
      if (!is_urgent_) {
        say(cause.what());
      }
    });
    job_.die_of(signal_);
  }

  /// Writes to standard output. Throws if that fails before any signal has come.
  void show(const std::string& text) {
    output_.put(STDOUT_FILENO, text);
    if (signal_ == 0) {
      output_.check();
    }
  }

private:
  void say(std::string_view text) {
    output_.put(STDERR_FILENO, fmt::format("troupe: {}\n", printable(text)));
  }

  launcher& job_;
  bool saves_;
  int signal_ = 0;
  bool is_urgent_ = false;
  job_output output_{job_.children(), [this](const own_signal& signal) { take(signal); }};
};

}  // namespace troupe::cli
