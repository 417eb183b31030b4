// The launcher's side of `troupe train`: it starts the workers, and shows what they report.

#include <troupe/cli/commands.hpp>
#include <troupe/cli/data/weights_file.hpp>
#include <troupe/cli/launch/launcher.hpp>
#include <troupe/cli/train/job_plan.hpp>
#include <troupe/cli/train/monitor.hpp>
#include <troupe/cli/train/progress_display.hpp>
#include <troupe/messages/fail.hpp>
#include <troupe/messages/failure.hpp>
#include <troupe/runtime/job_settings.hpp>

#include <openssl/sha.h>

#include <mutex>
#include <set>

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

job_outline start_workers(launcher& job, const train_flags& flags, const proto::TrainJob& plan) {
  job_outline outline{.address = job.address(),
                      .data = flags.data,
                      .samples = plan.train_labels().spec().shape(0),
                      .weights = 0,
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

/// What the workers have reported so far.
struct job_state {
  job_outline outline;
  bool started = false;
  std::optional<report> done;
  bool last_save_failed = false;
  std::set<int> complainers;
  std::optional<error> lost_peer;

  /// Throws if it is a first cause of failure.
  void take(const report& next, progress_display& display) {
    const proto::TrainReport& body = next.body;
    if (body.kind() == proto::TrainReport::STARTED) {
      started = true;
      display.start(outline, body);
    } else if (body.kind() == proto::TrainReport::RESUMED) {
      display.resumed(body.step(), outline.trainers);
    } else if (body.kind() == proto::TrainReport::PROGRESS) {
      display.progress(body);
    } else if (body.kind() == proto::TrainReport::EPOCH) {
      display.epoch(body);
    } else if (body.kind() == proto::TrainReport::CHECKPOINT) {
      last_save_failed = body.has_failure();
      if (!last_save_failed) {
        display.checkpoint(body);
      }
    } else if (body.kind() == proto::TrainReport::DONE) {
      done = next;
    } else if (const error cause = from_proto(body.failure()); cause.code() == errc::lost_peer) {
      complainers.insert(body.rank());
      lost_peer = lost_peer.value_or(cause);
    } else if (!started && cause.code() == errc::invalid_argument) {
      throw usage_error{cause};
    } else {
      throw error{cause};
    }
  }
};

/// Shows the workers' reports until all have ended. Throws the first cause if one fails.
void follow(launcher& job, report_queue& reports, job_state& state,
            std::unique_ptr<progress_display>& display) {
  const std::optional<report>& done = state.done;
  const std::optional<error>& lost_peer = state.lost_peer;
  while (!job.children().finished() || (!done && !lost_peer)) {
    const child_event event =
        job.next_event(lost_peer || job.children().finished() ? std::optional{blame_limit} : std::nullopt);
    const std::vector<report> news = reports.take();
    for (const report& next : news) {
      state.take(next, *display);
    }
    if (const auto* signal = std::get_if<own_signal>(&event)) {
      display.reset();
      job.children().die_of(signal->number);
    }
    if (const auto* ended = std::get_if<child_exit>(&event);
        ended != nullptr && !ended->succeeded() && !state.complainers.contains(ended->rank)) {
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
}

std::vector<tensor_source> tensors_of(const proto::Model& model, const array& weights) {
  std::vector<tensor_source> tensors;
  std::int64_t first = 0;
  for (const proto::Model::Parameter& entry : model.parameters()) {
    const array_spec spec{element_type::float32, {entry.shape().begin(), entry.shape().end()}};
    tensors.push_back(tensor_of(entry.name(), weights.part(first, spec.size()).reshaped(spec.shape)));
    first += spec.size();
  }
  return tensors;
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
    check_flags(flags, operators);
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
  job_state state{start_workers(job, flags, plan)};
  follow(job, reports, state, display);
  const array& weights = state.done->arrays.at(0);
  if (!flags.save.empty()) {
    save_weights(flags.save, tensors_of(plan.model(), weights));
  }
  display->done(state.done->body, sha256(weights.bytes()));
  if (state.last_save_failed) {
    fail(errc::system, "training has finished, but its last checkpoint was not saved");
  }
  return status_done;
}

}  // namespace troupe::cli
