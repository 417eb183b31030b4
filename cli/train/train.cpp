// The launcher's side of `troupe train`: it starts the workers, and shows what they report.

#include <troupe/actors/parameters/options.hpp>
#include <troupe/cli/commands.hpp>
#include <troupe/cli/data/weights_file.hpp>
#include <troupe/cli/launch/launcher.hpp>
#include <troupe/cli/output.hpp>
#include <troupe/cli/train/job_plan.hpp>
#include <troupe/cli/train/job_progress.hpp>
#include <troupe/cli/train/monitor.hpp>
#include <troupe/cli/train/progress_display.hpp>
#include <troupe/cli/train/stop_requests.hpp>
#include <troupe/cli/train/workers.hpp>
#include <troupe/messages/schemas/failure.hpp>
#include <troupe/messages/text/fail.hpp>

#include <openssl/sha.h>
#include <sys/wait.h>

#include <mutex>
#include <set>

namespace troupe::cli {
namespace {

using report = message<proto::TrainReport>;

/// When the run has failed, a worker is given this long to say why in its own words.
constexpr duration blame_limit = std::chrono::milliseconds{100};
/// When it has finished and this host's workers are gone, those of other hosts are given this long to report.
constexpr duration result_limit = std::chrono::seconds{60};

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

  monitor_state(actor_context& context, proto::TrainJob given, std::function<void(report)> forward)
      : self{context}, job{std::move(given)}, on_report{std::move(forward)} {}

  interface::behavior_type make_behavior() {
    return {[this](const message<proto::GetTrainJob>& request) -> answer<proto::TrainJob> {
              if (is_complete || !request.body.complete()) {
                return message<proto::TrainJob>{job};
              }
              early_workers.emplace_back(self);
              return later<proto::TrainJob>;
            },
            [this](message<proto::TrainJob>& complete) {
              job = std::move(complete.body);
              is_complete = true;
              std::ranges::for_each(std::exchange(early_workers, {}),
                                    [this](const auto& call) { call.reply({job}); });
            },
            [this](report& received) { on_report(std::move(received)); },
            [this](const message<proto::AwaitOutcome>&) {
              waiting.emplace_back(self);
              return later<proto::TrainReport>;
            },
            [this](const message<proto::TellOutcome>& last) {
              std::ranges::for_each(waiting, [&](const auto& call) { call.reply({last.body.outcome()}); });
            }};
  }

  actor_context& self;
  proto::TrainJob job;
  bool is_complete = false;
  std::vector<deferred<proto::TrainJob>> early_workers;
  std::function<void(report)> on_report;
  std::vector<deferred<proto::TrainReport>> waiting;
};

job_outline outline_of(const launcher& job, const train_flags& flags, const proto::TrainJob& plan) {
  job_outline outline{.address = job.address(),
                      .data = flags.data,
                      .samples = plan.train_labels().shape(0),
                      .weights = 0,
                      .epochs = plan.epochs(),
                      .is_sync = consistency::parse(plan.consistency()).is_sync()};
  for (const std::string flag : {"--tls", "--token-file"}) {
    if (const std::string value = value_of(flags.launch.settings, flag); !value.empty()) {
      outline.access_flags += fmt::format(" {} {}", flag, value);
    }
  }
  outline.access_flags += flags.launch.settings.contains("--plain-text") ? " --plain-text" : "";
  for (const proto::Model::Parameter& entry : plan.model().parameters()) {
    outline.weights += array_spec{element_type::float32, {entry.shape().begin(), entry.shape().end()}}.size();
  }
  return outline;
}

std::optional<duration> wait_limit(launcher& job, const job_progress& progress,
                                   std::optional<time_point> give_up_at) {
  if (give_up_at) {
    return *give_up_at - std::chrono::steady_clock::now();
  }
  return !progress.started() && job.children().finished() ? std::optional{launcher::others_poll}
                                                          : std::nullopt;
}

/// Shows what happens until a worker has the result, and returns that. Throws the first cause if the job
/// fails.
report follow(launcher& job, report_queue& reports, job_progress& progress, bool others_may_join,
              stop_requests& stop) {
  std::optional<time_point> give_up_at;
  while (!progress.done() && (!give_up_at || std::chrono::steady_clock::now() < *give_up_at)) {
    // Taken first and shown last, so that none is shown before the director's word that led to it.
    const std::vector<report> news = reports.take();
    const child_event event =
        job.next_event(news.empty() ? wait_limit(job, progress, give_up_at) : duration{});
    std::ranges::for_each(job.take_notices(), [&](const job_notice& notice) { progress.take(notice); });
    std::ranges::for_each(news, [&](const report& next) { progress.take(next); });
    if (const auto* signal = std::get_if<own_signal>(&event)) {
      stop.take(*signal);
    }
    if (const auto* ended = std::get_if<child_exit>(&event);
        ended != nullptr && WIFEXITED(ended->status) && WEXITSTATUS(ended->status) == status_head_silent) {
      fail(errc::lost_peer,
           "this launcher was silent for longer than --failure-timeout, so its workers have stopped");
    }
    // While the run is under way, its director decides.
    const bool deserted =
        job.children().finished() &&
        (progress.ended() ||
         (!progress.started() && (stop.signal() != 0 || (!others_may_join && !job.has_other_hosts()))));
    if (!give_up_at && (progress.failure() || deserted)) {
      const bool others_report = progress.ended() && !progress.failure() && job.has_other_hosts();
      give_up_at = std::chrono::steady_clock::now() + (others_report ? result_limit : blame_limit);
    }
  }
  if (progress.done()) {
    return *progress.done();
  }
  if (stop.signal() != 0 && !progress.started() && !progress.failure()) {
    fail(errc::cancelled, "the run was stopped before it started");
  }
  const error cause = progress.failure().value_or(
      progress.last_loss().value_or(error{errc::lost_peer, "all have ended"}).during("no worker is left"));
  if (!progress.started() && cause.code() == errc::invalid_argument) {
    throw usage_error{cause};
  }
  throw error{cause};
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

void tell_outcome(launcher& job, const monitor_actor& monitor, proto::TrainReport outcome) {
  job.await_timelines();
  message<proto::TellOutcome> last;
  *last.body.mutable_outcome() = std::move(outcome);
  call(job.home(), monitor, std::move(last));
}

int launch_training(const train_flags& flags) {
  const operator_registry operators = all_operators();
  checking_input([&] { check_flags(flags, operators); });
  if (!flags.launch.join.empty()) {
    return join_training(flags);
  }
  const dataset data = checking_input([&] { return load_data(flags.data); });
  proto::TrainJob plan = checking_input([&] { return plan_job(flags, data, operators); });

  report_queue reports;
  launcher job{flags.launch, "train", flags.trainers + flags.shards};
  const auto forward = [&](report received) {
    reports.push(std::move(received));
    job.children().wake();
  };
  const monitor_actor monitor = spawn<monitor_state>(job.home(), plan, forward);
  give_name(job.home(), monitor, monitor_name);
  const proto::Reserved& ranks = job.take_ranks(flags.trainers);
  const bool others_may_join = flags.trainers == 0 || flags.min_trainers > 0;
  if (others_may_join) {
    job.await_trainers();
  }
  complete_plan(plan, flags, ranks.size(), ranks.trainers());
  call(job.home(), monitor, message<proto::TrainJob>{plan});
  start_workers(job, flags, data);

  stop_requests stop{job, !flags.checkpoint.empty()};
  const std::unique_ptr<progress_display> display =
      progress_display::make(flags.json, std::bind_front(&stop_requests::show, &stop));
  const job_outline outline = outline_of(job, flags, plan);
  job.children().take_signals();  // Whoever reads the first line may send one at once.
  if (ranks.trainers() == 0) {    // The run's director says so only once a trainer has come.
    display->waiting(outline, 0);
  }
  job_progress progress{outline, *display};
  report last;
  try {
    last = follow(job, reports, progress, others_may_join, stop);
  } catch (const error& cause) {
    *last.body.mutable_failure() = to_proto(cause);
    tell_outcome(job, monitor, last.body);
    if (stop.signal() != 0) {
      stop.die(*display, cause);
    }
    std::ignore = detail::attempt([&] { display->pause(); });
    throw;
  }
  const array& weights = last.arrays.at(0);
  last.body.set_weights_sha256(sha256(weights.bytes()));
  tell_outcome(job, monitor, last.body);
  if (std::error_code ignored; std::filesystem::is_other(flags.save, ignored)) {  // A pipe may never be read.
    job.children().release_signals();
  }
  if (!flags.save.empty()) {
    save_weights(flags.save, tensors_of(plan.model(), weights));
  }
  display->done(last.body);
  if (progress.last_save_failed()) {
    fail(errc::system, "training has finished, but its last checkpoint was not saved");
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
