// The launcher of `troupe train` that has the role of head: it shows what the workers report.

#include <troupe/actors/parameters/options.hpp>
#include <troupe/cli/data/weights_file.hpp>
#include <troupe/cli/train/job_progress.hpp>
#include <troupe/cli/train/stop_requests.hpp>
#include <troupe/cli/train/train_host.hpp>
#include <troupe/messages/schemas/failure.hpp>
#include <troupe/messages/text/fail.hpp>

#include <openssl/sha.h>
#include <sys/wait.h>

namespace troupe::cli {
namespace {

using report = message<proto::TrainReport>;

/// When the run has failed, a worker is given this long to say why in its own words.
constexpr duration blame_limit = std::chrono::milliseconds{100};
/// When it has finished and this host's workers are gone, those of other hosts are given this long to report.
constexpr duration result_limit = std::chrono::seconds{60};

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

std::optional<duration> wait_limit(launcher& job, const job_progress& progress, const stop_requests& stop,
                                   std::optional<time_point> give_up_at) {
  if (give_up_at) {
    return *give_up_at - std::chrono::steady_clock::now();
  }
  const bool minds_others = !progress.started() || (job.is_successor() && stop.signal() != 0);
  return minds_others && job.children().finished() ? std::optional{launcher::others_poll} : std::nullopt;
}

/// Shows what happens until a worker has the result, and returns that, or nothing if the role has gone.
/// Throws the first cause if the job fails.
std::optional<report> follow(train_host& host, job_progress& progress, stop_requests& stop) {
  launcher& job = host.job;
  const bool others_may_join = host.flags.trainers == 0 || host.flags.min_trainers > 0 || job.is_successor();
  std::ranges::for_each(std::exchange(host.unshown, {}),
                        [&](const job_notice& notice) { progress.take(notice); });
  std::optional<time_point> give_up_at;
  while (!progress.done() && (!give_up_at || std::chrono::steady_clock::now() < *give_up_at)) {
    // Taken first and shown last, so that none is shown before the director's word that led to it.
    const std::vector<report> news = host.reports.take();
    const child_event event =
        host.next_event(news.empty() ? wait_limit(job, progress, stop, give_up_at) : duration{});
    if (!job.leads()) {
      return std::nullopt;
    }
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
    if (job.is_successor() && stop.signal() != 0 && job.children().finished() && !progress.ended() &&
        job.has_other_hosts()) {
      fail(errc::cancelled, "this host was told to stop");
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
    return progress.done();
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

void tell_outcome(launcher& job, proto::TrainReport outcome) {
  job.await_timelines();
  message<proto::TellOutcome> last;
  *last.body.mutable_outcome() = std::move(outcome);
  std::ignore =
      call_async(*job.head(), find<monitor_actor>(*job.head(), monitor_name), std::move(last)).get_result();
}

}  // namespace

bool lead(train_host& host, bool has_no_trainer) {
  launcher& job = host.job;
  const train_flags& flags = host.flags;
  const proto::TrainJob& plan = host.plan;
  stop_requests stop{job, !plan.checkpoint().empty()};
  const std::unique_ptr<progress_display> display =
      progress_display::make(flags.json, std::bind_front(&stop_requests::show, &stop));
  const job_outline outline = outline_of(job, flags, plan);
  job.children().take_signals();  // Whoever reads the first line may send one at once.
  if (has_no_trainer) {           // The run's director says so only once a trainer has come.
    display->waiting(outline, 0);
  }
  job_progress progress{outline, *display};
  report last;
  try {
    std::optional<report> result = follow(host, progress, stop);
    if (!result) {
      display->pause();
      return false;
    }
    last = std::move(*result);
  } catch (const error& cause) {
    *last.body.mutable_failure() = to_proto(cause);
    const bool others_go_on = job.is_successor() && stop.signal() != 0 && !progress.ended();
    if (job.leads() && !others_go_on) {
      tell_outcome(job, last.body);
    }
    if (stop.signal() != 0) {
      stop.die(*display, cause);
    }
    std::ignore = detail::attempt([&] { display->pause(); });
    throw;
  }
  const array& weights = last.arrays.at(0);
  last.body.set_weights_sha256(sha256(weights.bytes()));
  tell_outcome(job, last.body);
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
  return true;
}

}  // namespace troupe::cli
