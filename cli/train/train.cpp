// The launcher's side of `troupe train`: it checks all input, starts the workers, and shows what they report.

#include <troupe/actors/devices/device_manager.hpp>
#include <troupe/actors/parameters/optimizer_step.hpp>
#include <troupe/actors/training/plan.hpp>
#include <troupe/cli/commands.hpp>
#include <troupe/cli/data/dataset.hpp>
#include <troupe/cli/data/safetensors.hpp>
#include <troupe/cli/launch/launcher.hpp>
#include <troupe/cli/train/model_file.hpp>
#include <troupe/cli/train/monitor.hpp>
#include <troupe/cli/train/progress_display.hpp>
#include <troupe/messages/array_header.hpp>
#include <troupe/messages/failure.hpp>
#include <troupe/runtime/job_settings.hpp>
#include <troupe/runtime/node_core.hpp>
#include <troupe/runtime/os/os_environment.hpp>

#include <openssl/sha.h>

#include <mutex>

namespace troupe::cli {
namespace {

using report = message<proto::TrainReport>;

/// When workers report a lost peer, the process that died is given this long to be seen.
constexpr duration blame_limit = std::chrono::milliseconds{300};

/// Takes reports from the monitor to the main thread, which alone prints: a slow terminal must not hold up
/// membership.
class report_queue {
public:
  void push(report added) {
    const std::lock_guard lock{mutex_};
    if (!reports_.empty() && reports_.back().body.kind() == proto::TrainReport::PROGRESS) {
      reports_.pop_back();
    }
    reports_.push_back(std::move(added));
  }

  std::vector<report> take() {
    const std::lock_guard lock{mutex_};
    return std::exchange(reports_, {});
  }

private:
  std::mutex mutex_;
  std::vector<report> reports_;
};

struct monitor_state {
  using interface = monitor_actor;
  static constexpr const char* name = "monitor";

  monitor_state(actor_context& /*self*/, proto::TrainJob given, std::function<void(report)> forward)
      : job{std::move(given)}, on_report{std::move(forward)} {}

  interface::behavior_type make_behavior() {
    return {[this](const message<proto::GetTrainJob>&) { return message<proto::TrainJob>{job}; },
            [this](report& received) { on_report(std::move(received)); }};
  }

  proto::TrainJob job;
  std::function<void(report)> on_report;
};

void check_optimizer(const train_flags& flags, const operator_registry& operators) {
  std::vector<std::string> known;
  for (const operator_schema& schema : operators.schemas()) {
    if (is_optimizer(schema)) {
      known.push_back(schema.type());
    }
  }
  if (std::ranges::count(known, flags.optimizer) == 0) {
    refuse("--optimizer: '{}' is not one of {}", flags.optimizer, fmt::join(known, ", "));
  }
  if (std::isnan(flags.rate) || flags.rate < 0 || flags.rate > std::numeric_limits<float>::max()) {
    refuse("--lr: {} is not a finite rate of 0 or more", flags.rate);
  }
}

void check_device(const train_flags& flags, const operator_registry& operators, const proto::Model& model) {
  explain_failure([] { return "--device"; },
                  [&] {
                    const device_name wanted = device_name::parse(flags.device);
                    if (wanted.task) {
                      refuse("each process uses a device of its own, so the name cannot have a task");
                    }
                    std::vector<std::string> needed = operator_types(model);
                    needed.push_back(flags.optimizer);
                    node alone = node_core::start(make_os_environment(), {});
                    std::ignore =
                        device_manager{alone, {.operators = operators}}.local().place(wanted, needed);
                  });
}

dataset load_data(const std::string& folder) {
  if (std::error_code ignored; folder == train_flags{}.data && !std::filesystem::exists(folder, ignored)) {
    refuse("{} is missing: install Debian's package dataset-fashion-mnist, or give --data", folder);
  }
  return load_dataset(folder);
}

proto::TrainJob plan_job(const train_flags& flags, const dataset& data, const operator_registry& operators) {
  proto::TrainJob job;
  *job.mutable_model() = load_model(flags.model, operators, {data.train.width(), data.classes});
  check_device(flags, operators, job.model());
  std::ignore =
      make_plan({}, {.samples = data.train.count(), .batch = flags.batch, .epochs = flags.epochs}, operators);

  const auto describe = [](const table& shared, proto::TrainJob::Table* entry) {
    entry->set_file(shared.file.get());
    write_spec(shared.values.spec(), *entry->mutable_spec());
  };
  describe(data.train.features, job.mutable_train_features());
  describe(data.train.labels, job.mutable_train_labels());
  describe(data.test.features, job.mutable_test_features());
  describe(data.test.labels, job.mutable_test_labels());
  job.set_trainers(flags.trainers);
  job.set_slices(flags.slices > 0 ? flags.slices : flags.trainers);
  job.set_batch(flags.batch);
  job.set_epochs(flags.epochs);
  job.set_optimizer(flags.optimizer);
  job.set_rate(flags.rate);
  job.set_seed(flags.seed);
  job.set_device(flags.device);
  return job;
}

job_outline start_workers(launcher& job, const train_flags& flags, const proto::TrainJob& plan) {
  job_outline outline{.address = job.address(),
                      .data = flags.data,
                      .samples = plan.train_labels().spec().shape(0),
                      .weights = 0,
                      .slices = plan.slices(),
                      .epochs = plan.epochs(),
                      .trainers = plan.trainers()};
  for (const proto::Model::Parameter& entry : plan.model().parameters()) {
    outline.weights += array_spec{element_type::float32, {entry.shape().begin(), entry.shape().end()}}.size();
  }
  const std::string self = std::filesystem::read_symlink("/proc/self/exe");
  const child_command worker{.program = self,
                             .arguments = {self, "worker"},
                             .inherited = {plan.train_features().file(), plan.train_labels().file(),
                                           plan.test_features().file(), plan.test_labels().file()}};
  for (int rank = 0; rank < flags.trainers + flags.shards; ++rank) {
    outline.pids.push_back(job.start(rank, worker));
  }
  return outline;
}

/// Shows the workers' reports until all have ended, and returns the last. Throws the first cause if one
/// fails.
report follow(launcher& job, report_queue& reports, std::unique_ptr<progress_display>& display) {
  std::optional<report> done;
  std::map<int, error> complaints;
  std::optional<error> lost_peer;
  while (!job.children().finished() || (!done && !lost_peer)) {
    const child_event event =
        job.next_event(lost_peer || job.children().finished() ? std::optional{blame_limit} : std::nullopt);
    const std::vector<report> news = reports.take();
    for (const report& next : news) {
      if (next.body.kind() == proto::TrainReport::PROGRESS) {
        display->progress(next.body);
      } else if (next.body.kind() == proto::TrainReport::EPOCH) {
        display->epoch(next.body);
      } else if (next.body.kind() == proto::TrainReport::DONE) {
        done = next;
      } else if (const error cause = from_proto(next.body.failure()); cause.code() == errc::lost_peer) {
        complaints.emplace(next.body.rank(), lost_peer.emplace(lost_peer.value_or(cause)));
      } else {
        throw error{cause};
      }
    }
    if (const auto* signal = std::get_if<own_signal>(&event)) {
      display.reset();
      job.children().die_of(signal->number);
    }
    if (const auto* ended = std::get_if<child_exit>(&event);
        ended != nullptr && !ended->succeeded() && !complaints.contains(ended->rank)) {
      const std::string reason = fmt::format("rank {} (pid {}) {}", ended->rank, ended->pid, ended->how());
      display->lost(ended->rank, reason);
      fail(errc::lost_peer, "a worker was lost: {}", reason);
    }
    if (std::holds_alternative<std::monostate>(event) && news.empty() &&
        (lost_peer || job.children().finished())) {
      break;
    }
  }
  if (lost_peer || !done) {
    throw lost_peer.value_or(error{errc::lost_peer, "the workers ended without a result"});
  }
  return *done;
}

std::string sha256(std::span<const std::byte> bytes) {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
  SHA256(reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size(), digest.data());
  return fmt::format("{:02x}", fmt::join(digest, ""));
}

}  // namespace

int train(const train_flags& flags) {
  const operator_registry operators = all_operators();
  const lane_choice lane = checking_input([&] {
    check_optimizer(flags, operators);
    if (!flags.save.empty()) {
      check_can_save(flags.save);
    }
    return explain_failure([] { return "--lane"; }, [&] { return parse_lane(flags.lane); });
  });
  const dataset data = checking_input([&] { return load_data(flags.data); });
  const proto::TrainJob plan = checking_input([&] { return plan_job(flags, data, operators); });

  report_queue reports;
  launcher job{flags.trainers + flags.shards, lane};
  const auto forward = [&](report received) {
    reports.push(std::move(received));
    job.children().wake();
  };
  give_name(job.head(), spawn<monitor_state>(job.head(), plan, forward), monitor_name);

  std::unique_ptr<progress_display> display = progress_display::make(flags.json);
  display->start(start_workers(job, flags, plan));
  const report done = follow(job, reports, display);
  const array& weights = done.arrays.at(0);
  if (!flags.save.empty()) {
    save_safetensors(job.head().disk(), flags.save, plan.model(), weights);
  }
  display->done(done.body, sha256(weights.bytes()));
  return status_done;
}

}  // namespace troupe::cli
