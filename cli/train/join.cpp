// `troupe train --join`: it adds this host's processes to a job that another launcher has planned,
// and waits for the head to tell the outcome.

#include <troupe/cli/data/weights_file.hpp>
#include <troupe/cli/output.hpp>
#include <troupe/cli/train/job_plan.hpp>
#include <troupe/cli/train/progress_display.hpp>
#include <troupe/cli/train/train_host.hpp>
#include <troupe/cli/train/workers.hpp>
#include <troupe/messages/schemas/failure.hpp>
#include <troupe/runtime/links/link_table.hpp>
#include <troupe/runtime/membership/head_calls.hpp>
#include <troupe/runtime/node/node_core.hpp>

#include <atomic>
#include <chrono>
#include <csignal>
#include <optional>

namespace troupe::cli {
namespace {

/// The head of `troupe train` has its monitor from the start, and that of another program never.
constexpr duration monitor_limit = std::chrono::seconds{10};

proto::TrainJob fetch_job(node& home, bool is_complete = false) {
  const auto monitor = find<monitor_actor>(home, monitor_name);
  message<proto::GetTrainJob> request;
  request.body.set_complete(is_complete);
  result<message<proto::TrainJob>> job =
      call_async(home, monitor, request).within(monitor_limit).get_result();
  if (!job && job.failure().code() == errc::timed_out) {
    throw usage_error{{errc::invalid_argument, "--join: that job was not started by `troupe train`"}};
  }
  return std::move(job.value().body);
}

/// Sets `is_over` when it has come. If it fails, the launcher says whether it can mend that.
future<message<proto::TrainReport>> await_outcome(launcher& job,
                                                  const std::shared_ptr<std::atomic<bool>>& is_over) {
  node& home = *job.home().share();
  return across_heads(home,
                      [&home] {
                        return call_async(home, find<monitor_actor>(home, monitor_name),
                                          message<proto::AwaitOutcome>{}, no_time_limit);
                      })
      .then_result([&job, is_over](result<message<proto::TrainReport>> last) {
        *is_over = static_cast<bool>(last);
        job.children().wake();
        return std::move(last).value();
      });
}

}  // namespace

void join_training(train_host& host, dataset& data) {
  host.plan = fetch_job(host.job.home());
  host.flags = checking_input([&] { return adopt_flags(host.flags, host.plan); });
  if (!host.flags.save.empty() && !host.plan.checkpoint().empty()) {
    if (const result<void> saves = detail::attempt([&] { check_can_save(host.flags.save); }); !saves) {
      host.job.home().log(log_level::warning,
                          saves.failure().during("--save would fail if this host became the head").what());
    }
  }
  if (host.flags.trainers > 0) {
    data = checking_input([&] { return load_same_data(host.flags, host.plan); });
  }
  const proto::Reserved& ranks = host.job.take_ranks(host.flags.trainers);
  if (ranks.trainers() > 0) {  // The head had not met all hosts when it gave the plan.
    host.plan = fetch_job(host.job.home(), true);
  }
  start_workers(host.job, host.flags, data);
}

bool accompany(train_host& host) {
  launcher& job = host.job;
  const train_flags& flags = host.flags;
  auto is_over = std::make_shared<std::atomic<bool>>();
  future<message<proto::TrainReport>> outcome = await_outcome(job, is_over);
  int ending_signal = 0;
  const bool only_serves = flags.trainers + flags.shards == 0;  // It has had the role, and may have it again.
  const auto is_done = [&] {
    const bool awaits_outcome = (host.any_finished || only_serves) && ending_signal == 0;
    return *is_over || (job.children().finished() && !job.awaits_head() && !awaits_outcome);
  };
  std::optional<error> cut_off;
  for (child_event event; true; event = host.next_event()) {
    for (const job_notice& notice : job.take_notices()) {
      if (const auto* regained = std::get_if<head_regained>(&notice);
          regained != nullptr && regained->has_new_node) {
        outcome = await_outcome(job, is_over = std::make_shared<std::atomic<bool>>());
      } else if (const auto* cause = std::get_if<error>(&notice)) {
        cut_off = *cause;
      } else if (job.leads() || std::holds_alternative<proto::RunEvent>(notice)) {
        host.unshown.push_back(notice);
      }
    }
    if (const auto* signal = std::get_if<own_signal>(&event)) {
      // Its processes hand their part over, which leaves a checkpoint if they are the last.
      const bool is_first_interrupt = signal->number == SIGINT && ending_signal != SIGINT;
      signal->number == SIGTERM || is_first_interrupt ? job.terminate() : job.die_of(signal->number);
      ending_signal = signal->number;
    }
    if (job.leads() && ending_signal == 0) {
      return false;
    }
    if (cut_off || is_done()) {
      break;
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
  if (!told && told.failure().code() == errc::timed_out && host.failed) {
    fail(errc::lost_peer, "this host has no process left in the job: rank {} (pid {}) {}", host.failed->rank,
         host.failed->pid, host.failed->how());
  }
  if (!told && cut_off) {
    throw error{*cut_off};
  }
  const proto::TrainReport last = told.value().body;
  if (last.has_failure()) {
    throw from_proto(last.failure());
  }
  progress_display::make(flags.json, emit)->done(last);
  return true;
}

}  // namespace troupe::cli
