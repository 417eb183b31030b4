// The launcher's side of `troupe train`: it plans the job or joins one, and starts the workers.

#include <troupe/cli/commands.hpp>
#include <troupe/cli/output.hpp>
#include <troupe/cli/train/job_plan.hpp>
#include <troupe/cli/train/progress_display.hpp>
#include <troupe/cli/train/train_host.hpp>
#include <troupe/cli/train/workers.hpp>

namespace troupe::cli {
namespace {

/// Returns whether the job starts with no trainer.
bool found_training(train_host& host, const dataset& data) {
  const monitor_actor monitor = host.start_monitor(host.job.home());
  const proto::Reserved& ranks = host.job.take_ranks(host.flags.trainers);
  if (host.flags.trainers == 0 || host.flags.min_trainers > 0) {
    host.job.await_trainers();
  }
  complete_plan(host.plan, host.flags, ranks.size(), ranks.trainers());
  call(host.job.home(), monitor, message<proto::TrainJob>{host.plan});
  start_workers(host.job, host.flags, data);
  return ranks.trainers() == 0;
}

int launch_training(const train_flags& flags) {
  const operator_registry operators = all_operators();
  checking_input([&] { check_flags(flags, operators); });
  const bool joins = !flags.launch.join.empty();
  dataset data = joins ? dataset{} : checking_input([&] { return load_data(flags.data); });
  const proto::TrainJob plan =
      joins ? proto::TrainJob{} : checking_input([&] { return plan_job(flags, data, operators); });
  train_host host{flags};
  host.plan = plan;
  host.job.prepare_heads_with(
      [&host](node& head) { call(head, host.start_monitor(head), message<proto::TrainJob>{host.plan}); });
  bool has_no_trainer = false;
  if (joins) {
    join_training(host, data);
  } else {
    has_no_trainer = found_training(host, data);
  }
  while (!(host.job.leads() ? lead(host, std::exchange(has_no_trainer, false)) : accompany(host))) {
  }
  return status_done;
}

}  // namespace

int train(const train_flags& flags) {
  try {
    return launch_training(flags);
  } catch (const std::exception& cause) {
    if (flags.json) {  // The first failure counts, and may be that of this output.
      std::ignore = detail::attempt([&] { progress_display::make(true, emit)->failed(cause.what()); });
    }
    throw;
  }
}

}  // namespace troupe::cli
