#include <troupe/actors/checkpoints/saving/folder.hpp>
#include <troupe/actors/checkpoints/saving/warm_start.hpp>
#include <troupe/actors/devices/device_manager.hpp>
#include <troupe/actors/parameters/shard/optimizer.hpp>
#include <troupe/actors/training/loop/plan.hpp>
#include <troupe/assembly/start_node.hpp>
#include <troupe/cli/data/weights_file.hpp>
#include <troupe/cli/train/job_plan.hpp>
#include <troupe/cli/train/model_file.hpp>
#include <troupe/messages/arrays/array_header.hpp>
#include <troupe/messages/hashing/mix.hpp>
#include <troupe/runtime/os/os_disk.hpp>
#include <troupe/runtime/os/os_environment.hpp>

#include <unistd.h>

#include <cmath>

namespace troupe::cli {
namespace {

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

void check_devices(const train_flags& flags, const operator_registry& operators, const proto::Model& model) {
  node alone = start_node(make_os_environment(), {});
  const device_manager devices{alone, {.operators = operators}};
  const auto check = [&](const char* flag, const std::string& name, const std::vector<std::string>& needed) {
    explain_failure([flag] { return flag; },
                    [&] {
                      const device_name wanted = device_name::parse(name);
                      if (wanted.task) {
                        refuse("each process uses a device of its own, so the name cannot have a task");
                      }
                      std::ignore = devices.local().place(wanted, needed);
                    });
  };
  check("--device", flags.device, operator_types(model));
  check("--shard-device", flags.shard_device, {flags.optimizer});
}

void check_checkpoint_folder(const std::string& folder) {
  std::error_code failure;
  std::filesystem::create_directories(folder, failure);
  if (failure || access(folder.c_str(), W_OK | X_OK) < 0) {
    throw system_failure("cannot write checkpoints to " + folder, failure ? failure.value() : errno);
  }
}

/// By the names of the flags, so that a refusal to resume says which to change.
std::map<std::string, std::string> settings_of(const train_flags& flags, const samples& data,
                                               const proto::Model& model) {
  std::string forward;
  for (const operator_descriptor& descriptor : model.forward()) {
    forward += descriptor.SerializeAsString();
  }
  for (const proto::Model::Parameter& entry : model.parameters()) {
    forward += fmt::format("{} {} {}\n", entry.name(), entry.mean(), entry.bound());
  }
  return {{"--data", fmt::format("{:016x}{:016x}", checksum_of(data.features.values.bytes()),
                                 checksum_of(data.labels.values.bytes()))},
          {"--model", fmt::format("{:016x}", checksum_of(std::as_bytes(std::span{forward})))},
          {"--batch", std::to_string(flags.batch)},
          {"--epochs", std::to_string(flags.epochs)},
          {"--optimizer", flags.optimizer},
          {"--lr", fmt::format("{}", flags.rate)}};
}

/// Those that the head decides for the whole job, and the two that a host takes from it unless it has its
/// own.
std::map<std::string, std::string> shared_flags(const train_flags& flags) {
  return {{"--slices", std::to_string(flags.slices)},
          {"--batch", std::to_string(flags.batch)},
          {"--epochs", std::to_string(flags.epochs)},
          {"--optimizer", flags.optimizer},
          {"--lr", fmt::format("{}", flags.rate)},
          {"--seed", std::to_string(flags.seed)},
          {"--model", flags.model},
          {"--shard-device", flags.shard_device},
          {"--save", flags.save},
          {"--consistency", flags.consistency},
          {"--checkpoint", flags.checkpoint},
          {"--checkpoint-every", std::to_string(flags.checkpoint_every)},
          {"--start-from", flags.start_from},
          {"--with-optimizer-state", fmt::format("{}", flags.with_optimizer_state)},
          {"--min-trainers", std::to_string(flags.min_trainers)},
          {"--copies", std::to_string(flags.copies)},
          {"--data", std::filesystem::absolute(flags.data)},
          {"--device", flags.device}};
}

std::uint64_t checksum_of_all(const dataset& data) {
  std::uint64_t all = 0;
  for (const table* part :
       {&data.train.features, &data.train.labels, &data.test.features, &data.test.labels}) {
    all = mix(mix(all, checksum_of(part->values.bytes())), part->values.size());
  }
  return all;
}

}  // namespace

train_flags adopt_flags(train_flags flags, const proto::TrainJob& job) {
  for (const auto& [name, own] : shared_flags(flags)) {
    const std::string& head = job.flags().at(name);
    if (name == "--data" || name == "--device") {
      std::string& value = name == "--data" ? flags.data : flags.device;
      value = flags.given.contains(name) ? value : head;
    } else if (flags.given.contains(name) && own != head) {
      refuse("{} is '{}' here, and '{}' in the job; a host that joins can leave it out", name, own, head);
    }
  }
  flags.save = job.save();
  return flags;
}

dataset load_same_data(const train_flags& flags, const proto::TrainJob& job) {
  dataset data = load_data(flags.data);
  if (checksum_of_all(data) != job.data_checksum()) {
    refuse("--data: {} differs from the job's data", flags.data);
  }
  check_devices(flags, all_operators(), job.model());
  return data;
}

void check_flags(const train_flags& flags, const operator_registry& operators) {
  if (flags.trainers == 0 && (flags.launch.join.empty() ? flags.launch.listen.empty() : flags.shards == 0)) {
    refuse("-n: 0 needs --listen, so that trainers can join, or --join with --shards");
  }
  check_optimizer(flags, operators);
  if (!flags.save.empty()) {
    check_can_save(flags.save);
  }
}

dataset load_data(const std::string& folder) {
  if (std::error_code ignored; folder == train_flags{}.data && !std::filesystem::exists(folder, ignored)) {
    refuse(
        "{} is missing. On Debian or Ubuntu, `sudo apt install dataset-fashion-mnist` brings it. Elsewhere, "
        "put the "
        "four *-ubyte.gz files of https://github.com/zalandoresearch/fashion-mnist/tree/master/data/fashion "
        "into a "
        "folder, and give that as --data",
        folder);
  }
  return load_dataset(folder);
}

void complete_plan(proto::TrainJob& job, const train_flags& flags, int ranks, int trainers) {
  job.set_ranks(ranks);
  if (flags.slices == 0 && job.slices() > 0) {
    job.set_slices(std::max<std::int64_t>(job.slices(), trainers));
  }
}

proto::TrainJob plan_job(const train_flags& flags, const dataset& data, const operator_registry& operators) {
  proto::TrainJob job;
  *job.mutable_model() = load_model(flags.model, operators, {data.train.width(), data.classes});
  check_devices(flags, operators, job.model());
  std::ignore =
      make_plan({}, {.samples = data.train.count(), .batch = flags.batch, .epochs = flags.epochs}, operators);

  const auto describe = [](const table& shared, proto::ArrayHeader* entry) {
    write_spec(shared.values.spec(), *entry);
  };
  describe(data.train.features, job.mutable_train_features());
  describe(data.train.labels, job.mutable_train_labels());
  describe(data.test.features, job.mutable_test_features());
  describe(data.test.labels, job.mutable_test_labels());
  job.set_data_checksum(checksum_of_all(data));
  const auto shared = shared_flags(flags);
  job.mutable_flags()->insert(shared.begin(), shared.end());
  if (std::error_code ignored; !flags.save.empty() && !std::filesystem::is_other(flags.save, ignored)) {
    job.set_save(std::filesystem::absolute(flags.save));
  }
  job.set_copies(flags.copies);
  job.set_min_trainers(flags.min_trainers);
  // Not left to the run, which cannot count a trainer that is lost before it comes.
  os_disk files;
  const bool resumes = !flags.checkpoint.empty() && std::filesystem::is_directory(flags.checkpoint) &&
                       !list_checkpoints(files, flags.checkpoint).empty();
  if (flags.trainers == 0 && flags.launch.hosts <= 1 && flags.slices == 0 && flags.min_trainers == 0 &&
      !resumes) {
    refuse("-n: 0 needs --slices, since no more trainers than that can share the work");
  }
  job.set_slices(flags.slices > 0 || resumes ? flags.slices : std::max(flags.min_trainers, 1));
  if (!flags.start_from.empty() && !resumes) {
    job.set_start_from(
        explain_failure([] { return "--start-from"; },
                        [&] { return locate_weights(files, files.resolve(flags.start_from)); }));
    job.set_with_optimizer_state(flags.with_optimizer_state);
  }
  job.set_batch(flags.batch);
  job.set_epochs(flags.epochs);
  job.set_optimizer(flags.optimizer);
  job.set_rate(flags.rate);
  job.set_seed(flags.seed);
  job.set_shard_device(flags.shard_device.empty() ? flags.device : flags.shard_device);
  job.set_consistency(to_string(explain_failure([] { return "--consistency"; },
                                                [&] { return consistency::parse(flags.consistency); })));
  if (!flags.checkpoint.empty()) {
    job.set_checkpoint(settled({flags.checkpoint}, files).folder);  // A host that joins may work elsewhere.
    check_checkpoint_folder(flags.checkpoint);
    job.set_checkpoint_every(flags.checkpoint_every);
    const auto settings = settings_of(flags, data.train, job.model());
    job.mutable_settings()->insert(settings.begin(), settings.end());
  }
  return job;
}

}  // namespace troupe::cli
