// `troupe train --join`: it adds this host's processes to a job that another launcher has planned.

#include <troupe/cli/output.hpp>
#include <troupe/cli/train/job_plan.hpp>
#include <troupe/cli/train/monitor.hpp>
#include <troupe/cli/train/progress_display.hpp>
#include <troupe/cli/train/workers.hpp>
#include <troupe/messages/schemas/failure.hpp>
#include <troupe/runtime/links/link_table.hpp>
#include <troupe/runtime/node/node_core.hpp>

#include <atomic>
#include <chrono>
#include <csignal>
#include <optional>

namespace troupe::cli {
namespace {

/// The head of `troupe train` has its monitor from the start, and that of another program never.
constexpr duration monitor_limit = std::chrono::seconds{10};

proto::TrainJob fetch_job(node& home) {
  const auto monitor = find<monitor_actor>(home, monitor_name);
  result<message<proto::TrainJob>> job =
      call_async(home, monitor, message<proto::GetTrainJob>{}).within(monitor_limit).get_result();
  if (!job && job.failure().code() == errc::timed_out) {
    throw usage_error{{errc::invalid_argument, "--join: that job was not started by `troupe train`"}};
  }
  return std::move(job.value().body);
}

/// Sets `is_over` unless the link to the head is lost, which the launcher may mend.
future<message<proto::TrainReport>> await_outcome(launcher& job,
                                                  const std::shared_ptr<std::atomic<bool>>& is_over) {
  return call_async(job.home(), find<monitor_actor>(job.home(), monitor_name), message<proto::AwaitOutcome>{},
                    no_time_limit)
      .then_result([&job, is_over](result<message<proto::TrainReport>> last) {
        *is_over = last || last.failure().code() != errc::lost_peer;
        job.children().wake();
        return std::move(last).value();
      });
}

}  // namespace

int join_training(const train_flags& given) {
  launcher job{given.launch, "train", given.trainers + given.shards};
  const proto::TrainJob plan = fetch_job(job.home());
  const train_flags flags = checking_input([&] { return adopt_flags(given, plan); });
  const dataset data =
      flags.trainers == 0 ? dataset{} : checking_input([&] { return load_same_data(flags, plan); });
  const auto is_over = std::make_shared<std::atomic<bool>>();
  future<message<proto::TrainReport>> outcome = await_outcome(job, is_over);
  job.take_ranks(flags.trainers);
  start_workers(job, flags, data);

  int ending_signal = 0;
  std::optional<child_exit> failed;
  bool any_finished = false;
  while (!*is_over &&
         (!job.children().finished() || job.awaits_head() || (any_finished && ending_signal == 0))) {
    const child_event event = job.next_event();
    for (const job_notice& notice : job.take_notices()) {
      if (std::holds_alternative<head_regained>(notice)) {
        outcome = await_outcome(job, is_over);
      } else if (std::holds_alternative<error>(notice)) {
        *is_over = true;
      }
    }
    if (const auto* signal = std::get_if<own_signal>(&event)) {
      // Its processes hand their part over, which leaves a checkpoint if they are the last.
      const bool is_first_interrupt = signal->number == SIGINT && ending_signal != SIGINT;
      signal->number == SIGTERM || is_first_interrupt ? job.terminate() : job.die_of(signal->number);
      ending_signal = signal->number;
    } else if (const auto* ended = std::get_if<child_exit>(&event)) {
      any_finished = any_finished || ended->succeeded();
      failed = ended->succeeded() ? failed : *ended;
    }
  }
  if (ending_signal != 0) {
    if (flags.json) {
      progress_display::make(true, emit)->failed("this host was told to stop");
    }
    job.die_of(ending_signal);
  }
  // Its workers may have been a few heartbeats quicker to miss the head.
  const duration lead = node_access(job.home())->links().failure_timeout() / 5;
  const result<message<proto::TrainReport>> told = std::move(outcome).within(lead).get_result();
  if (!told && told.failure().code() == errc::timed_out) {
    fail(errc::lost_peer, "this host has no process left in the job: rank {} (pid {}) {}",
         failed.value().rank, failed.value().pid, failed.value().how());
  }
  const proto::TrainReport last = told.value().body;
  if (last.has_failure()) {
    throw from_proto(last.failure());
  }
  progress_display::make(flags.json, emit)->done(last);
  return status_done;
}

}  // namespace troupe::cli
