// A process of `troupe train`. It is an ordinary user of troupe::training and troupe::device.

#include <troupe/actors/devices/client/array_copier.hpp>
#include <troupe/actors/devices/device_manager.hpp>
#include <troupe/actors/training/training.hpp>
#include <troupe/cli/commands.hpp>
#include <troupe/cli/data/dataset.hpp>
#include <troupe/cli/train/model_file.hpp>
#include <troupe/cli/train/monitor.hpp>
#include <troupe/kernels/backward.hpp>
#include <troupe/messages/arrays/array_header.hpp>
#include <troupe/messages/arrays/copy_bytes.hpp>
#include <troupe/messages/schemas/failure.hpp>
#include <troupe/runtime/membership/head_calls.hpp>
#include <troupe/runtime/node/loss_tracker.hpp>
#include <troupe/runtime/node/node_core.hpp>

#include <algorithm>
#include <csignal>
#include <numeric>
#include <random>
#include <sstream>

namespace troupe::cli {
namespace {

using namespace std::chrono_literals;

constexpr std::int64_t evaluation_batch = 250;
constexpr duration progress_interval = 100ms;

/// Of the epoch so far. Checkpoints keep it as text.
struct epoch_totals {
  double loss = 0;
  double weight = 0;
  double seconds = 0;
};

training start_training(node& home, const proto::TrainJob& job, std::int64_t sample_count, const device& on,
                        epoch_totals& totals) {
  std::mt19937_64 random{job.seed()};
  std::vector<array> values;
  std::vector<parameter> parameters;
  for (const proto::Model::Parameter& entry : job.model().parameters()) {
    const array& made = values.emplace_back(
        array::allocate({element_type::float32, {entry.shape().begin(), entry.shape().end()}}));
    // The standard's distributions differ between libraries; its generators do not.
    std::ranges::generate(made.writable().values<float>(), [&] {
      const double unit = static_cast<double>(random() >> 11U) * 0x1p-53;
      return static_cast<float>(entry.mean() + (entry.bound() * ((2 * unit) - 1)));
    });
    parameters.push_back({entry.name(), made});
  }
  const checkpoint_options checkpoints{.folder = job.checkpoint(),
                                       .settings = {job.settings().begin(), job.settings().end()}};
  const warm_start source{job.start_from(), job.with_optimizer_state()};
  return {home,
          parameters,
          {.samples = sample_count,
           .batch = job.batch(),
           .epochs = job.epochs(),
           .slices = job.slices(),
           .seed = job.seed(),
           .optimizer = {.type = job.optimizer(), .rate = job.rate(), .schedule = rate_schedule::cosine},
           .consistency = consistency::parse(job.consistency()),
           .shard_device = job.shard_device(),
           .arrays_on = to_string(on.info().name),
           .checkpoints = checkpoints,
           .checkpoint_every = job.checkpoint_every(),
           .start_from = source,
           .save_state =
               [&totals] { return fmt::format("{} {} {}", totals.loss, totals.weight, totals.seconds); },
           .load_state =
               [&totals](std::string_view text) {
                 std::istringstream{std::string{text}} >> totals.loss >> totals.weight >> totals.seconds;
               },
           .min_trainers = job.min_trainers(),
           .copies = job.copies()}};
}

/// Runs a model's passes on a device.
class network {
public:
  network(const proto::Model& model, device on, const training& run)
      : model_{model}, device_{std::move(on)}, passes_{model.forward().begin(), model.forward().end()} {
    passes_.insert(passes_.end(), model.backward().begin(), model.backward().end());
    for (const proto::Model::Parameter& entry : model.parameters()) {
      weights_.push_back({entry.name(), run.weight(entry.name())});
    }
  }

  void learn(const samples& data, slice& part) {
    std::vector<binding> bindings = bind(data, part.samples());
    part.skip_zeroing();
    for (const proto::Model::Parameter& entry : model_.parameters()) {
      bindings.push_back({gradient_name(entry.name()), part.gradient(entry.name())});
    }
    device_.run(passes_, bindings);
    part.report(std::accumulate(losses_.begin(), losses_.end(), 0.0));
  }

  std::int64_t count_correct(const samples& data, std::int64_t first, std::int64_t count) {
    std::vector<std::int64_t> indices(count);
    std::iota(indices.begin(), indices.end(), first);
    device_.run(std::span{passes_}.first(model_.forward_size()), bind(data, indices));
    const array scores = device_.read(model_.scores());
    const std::int64_t classes = scores.shape()[1];
    std::int64_t correct = 0;
    for (std::int64_t sample = 0; sample < count; ++sample) {
      const std::span row = scores.values<float>().subspan(sample * classes, classes);
      correct += std::ranges::max_element(row) - row.begin() == labels_[sample] ? 1 : 0;
    }
    return correct;
  }

  /// All of them in a row, on the host.
  [[nodiscard]] array copy_weights(const array_copier& carrier) const {
    std::vector<float> all;
    for (const auto& [name, memory] : weights_) {
      const array values = carrier.copy_of(memory);
      all.insert(all.end(), values.values<float>().begin(), values.values<float>().end());
    }
    return all;
  }

private:
  /// Gathers the samples, and binds all that the forward pass needs.
  std::vector<binding> bind(const samples& data, std::span<const std::int64_t> indices) {
    const std::int64_t width = data.width();
    const array& stored = data.features.values;
    const std::int64_t row_bytes = width * size_of(stored.type());
    features_.resize(indices.size() * width);
    labels_.resize(indices.size());
    losses_.resize(indices.size());
    for (std::size_t i = 0; i < indices.size(); ++i) {
      if (i + 1 < indices.size()) {
        // Shuffled samples are in no cache, and too short for the processor to fetch ahead by itself.
        prefetch(&stored.bytes()[indices[i + 1] * row_bytes], std::min<std::size_t>(row_bytes, 4096));
      }
      labels_[i] = data.labels.values.values<std::int64_t>()[indices[i]];
      if (stored.type() == element_type::uint8) {
        std::ranges::transform(stored.values<std::uint8_t>().subspan(indices[i] * width, width),
                               &features_[i * width],
                               [](std::uint8_t pixel) { return static_cast<float>(pixel) / 255; });
      } else {
        std::ranges::copy(stored.values<float>().subspan(indices[i] * width, width), &features_[i * width]);
      }
    }
    std::vector<binding> bindings = weights_;
    bindings.push_back({features_variable, array_view{features_}.reshaped({std::ssize(indices), width})});
    bindings.push_back({labels_variable, labels_});
    bindings.push_back({model_.loss(), losses_});
    return bindings;
  }

  const proto::Model& model_;
  device device_;
  std::vector<operator_descriptor> passes_;  // Forward, then backward.
  std::vector<binding> weights_;
  std::vector<float> features_;
  std::vector<std::int64_t> labels_;
  std::vector<float> losses_;
};

void train_model(node& home, const monitor_actor& monitor, const proto::TrainJob& job,
                 std::span<const std::string> arguments, std::optional<training>& kept,
                 epoch_totals& totals) {
  const auto open = [&](int argument, const proto::ArrayHeader& spec) {
    return table::open(descriptor{std::stoi(arguments[argument])}, read_spec(spec));
  };
  const samples train_data{open(1, job.train_features()), open(2, job.train_labels())};
  const samples test_data{open(3, job.test_features()), open(4, job.test_labels())};
  const device on = device_manager{home}.open(arguments[0], operator_types(job.model()));
  training& run = kept.emplace(start_training(home, job, train_data.count(), on, totals));
  network model{job.model(), on, run};

  proto::TrainReport status;
  const auto report = [&](proto::TrainReport::Kind kind, std::vector<array> arrays = {}) {
    status.set_kind(kind);
    if (run.trainer() == 0 ||
        kind != proto::TrainReport::PROGRESS) {  // Any one may be lost before it has sent.
      send(home, monitor, message<proto::TrainReport>{status, std::move(arrays)});
    }
  };
  const auto test = [&] {
    const auto correct =
        run.evaluate(test_data.count(), evaluation_batch, [&](std::int64_t first, std::int64_t count) {
          return std::vector{static_cast<double>(model.count_correct(test_data, first, count))};
        });
    status.set_test_accuracy(correct.at(0) / static_cast<double>(test_data.count()));
  };

  const training_progress& progress = run.progress();
  status.set_step(progress.steps);
  status.set_total_steps(progress.total_steps);
  time_point counted = home.now();
  time_point reported = counted;
  for (bool more = true; more;) {
    training_step* step = run.next();
    more = step != nullptr;
    if (progress.steps > 0) {  // After resuming too: the state is from before that step was applied.
      const time_point now = home.now();
      totals.loss += progress.loss_sum;
      totals.weight += progress.weight;
      totals.seconds += std::chrono::duration<double>{now - std::exchange(counted, now)}.count();
      status.set_step(progress.steps);
      status.set_epoch(((progress.steps - 1) / progress.steps_per_epoch) + 1);
      status.set_samples(static_cast<double>(progress.ended_epoch()
                                                 ? train_data.count()
                                                 : progress.steps % progress.steps_per_epoch * job.batch()));
      status.set_loss(totals.loss / totals.weight);
      status.set_seconds(totals.seconds);
      if (now - reported > progress_interval) {
        reported = now;
        report(proto::TrainReport::PROGRESS);
      }
    }
    if (progress.ended_epoch()) {
      if (!more || !step->is_replay()) {
        test();
        report(proto::TrainReport::EPOCH);
      }
      totals = {};
      counted = home.now();
    }
    if (more) {
      std::ranges::for_each(step->slices(), [&](slice& part) { model.learn(train_data, part); });
    }
  }
  if (job.epochs() == 0) {
    test();
  }
  const array weights = model.copy_weights(array_copier{home});
  if (!std::ranges::all_of(weights.values<float>(), [](float weight) { return std::isfinite(weight); })) {
    fail(errc::not_finite, "step {}: the weights are not finite; try a lower learning rate",
         status.step() - 1);
  }
  report(proto::TrainReport::DONE, {weights});
}

}  // namespace

int work(std::span<const std::string> arguments) {
  std::ignore =
      std::signal(SIGINT, SIG_IGN);  // A terminal sends it to every process, and the launcher acts on it.
  const bool has_launcher = process_variables().contains("TROUPE_JOIN");
  if (!has_launcher || (!arguments.empty() && arguments.size() != 5)) {
    throw usage_error{{errc::invalid_argument, "workers are started by `troupe train`"}};
  }
  node home = node::join();
  const device_manager devices{home, {.operators = all_operators()}};
  const auto monitor = find<monitor_actor>(home, monitor_name);
  proto::TrainJob job;
  epoch_totals totals;
  std::optional<training> run;  // It outlasts a failure, so that the launcher hears the cause first.
  try {
    message<proto::GetTrainJob> request;
    request.body.set_complete(true);
    job = across_heads(home, [&] { return call_async(home, monitor, request); }).get().body;
    arguments.empty() ? host_shard(home) : train_model(home, monitor, job, arguments, run, totals);
    return status_done;
  } catch (const std::exception&) {
    const error cause = error::from();
    if (node_access(home)->losses().head_fell_silent()) {
      return status_head_silent;
    }
    if (cause.code() == errc::cancelled || cause.code() == errc::lost_peer) {  // The launcher knows.
      return cause.code() == errc::cancelled ? status_done : status_failed;
    }
    if (!run && home.rank() >= job.ranks()) {  // A host that cannot join does not end the job.
      throw;
    }
    message<proto::TrainReport> last;
    last.body.set_kind(proto::TrainReport::FAILED);
    last.body.set_rank(home.rank());
    last.body.set_had_part(run.has_value());
    *last.body.mutable_failure() = to_proto(cause);
    std::ignore = call_async(home, monitor, std::move(last)).get_result();
    return status_failed;
  }
}

}  // namespace troupe::cli
