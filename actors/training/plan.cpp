#include <troupe/actors/parameters/optimizer_step.hpp>
#include <troupe/actors/training/plan.hpp>
#include <troupe/messages/fail.hpp>

#include <google/protobuf/util/message_differencer.h>

#include <algorithm>

namespace troupe {
namespace {

void check_at_least(std::string_view option, std::int64_t value, std::int64_t least) {
  if (value < least) {
    refuse("the training option '{}' must be at least {}, not {}", option, least, value);
  }
}

proto::Optimizer check_optimizer(const optimizer_options& options, const operator_registry& operators) {
  const operator_schema& schema = operators.at(options.type).schema;
  if (!is_optimizer(schema)) {
    refuse("operator {} is not an optimizer", options.type);
  }
  const operator_descriptor sample = optimizer_step{.rate = options.rate}.describe(schema, options.settings);
  proto::Optimizer checked;
  checked.set_type(options.type);
  for (const proto::Attribute& attribute : sample.attributes()) {
    if (std::ranges::count(options.settings, attribute.name(), &argument::name) > 0) {
      *checked.add_settings() = attribute;
    }
  }
  return checked;
}

void check_same(const proto::TrainingPlan& first, int first_rank, const proto::TrainingPlan& other,
                int other_rank) {
  std::string report;
  bool same = false;
  {
    google::protobuf::util::MessageDifferencer differencer;  // It finishes the report when it is destroyed.
    differencer.ReportDifferencesToString(&report);
    differencer.set_message_field_comparison(google::protobuf::util::MessageDifferencer::EQUIVALENT);
    same = differencer.Compare(first, other);
  }
  if (!same) {
    refuse("ranks {} and {} give different parameters or options ({})", first_rank, other_rank,
           report.substr(0, report.find('\n')));
  }
}

std::int64_t weight_count(const proto::TrainingPlan& plan) {
  std::int64_t count = 0;
  for (const auto& entry : plan.parameters()) {
    count += array_spec{element_type::float32, {entry.shape().begin(), entry.shape().end()}}.size();
  }
  return count;
}

}  // namespace

proto::TrainingPlan make_plan(const std::vector<parameter>& parameters, const training_options& options,
                              const operator_registry& operators) {
  check_at_least("samples", options.samples, 1);
  check_at_least("batch", options.batch, 1);
  check_at_least("epochs", options.epochs, 0);
  check_at_least("slices", options.slices, 0);
  if (std::int64_t total = 0; __builtin_mul_overflow(options.samples, options.epochs, &total)) {
    refuse("{} epochs of {} samples overflow 64 bits", options.epochs, options.samples);
  }
  proto::TrainingPlan plan;
  for (const auto& [name, initial] : parameters) {
    proto::TrainingPlan::Parameter& entry = *plan.add_parameters();
    entry.set_name(name);
    entry.mutable_shape()->Add(initial.shape().begin(), initial.shape().end());
  }
  plan.set_samples(options.samples);
  plan.set_batch(options.batch);
  plan.set_epochs(options.epochs);
  plan.set_slices(options.slices);
  plan.set_seed(options.seed);
  plan.set_shuffle(options.shuffle);
  *plan.mutable_optimizer() = check_optimizer(options.optimizer, operators);
  plan.set_rate(options.optimizer.rate);
  plan.set_schedule(static_cast<std::uint32_t>(options.optimizer.schedule));
  plan.set_check_finite(options.check_finite);
  return plan;
}

cast_list::cast_list(const std::vector<std::string>& participants) {
  proto::TrainingPlan plan;
  std::vector<shard> with_trainers;
  for (int rank = 0; rank < std::ssize(participants); ++rank) {
    proto::Participant participant;
    participant.ParseFromString(participants[rank]);
    (participant.has_trainer() ? with_trainers : shards).push_back({rank, participant.shard(), 0, 0});
    if (participant.has_trainer()) {
      if (trainers.empty()) {
        plan = participant.plan();
      }
      trainer_ranks.push_back(rank);
      trainers.push_back(participant.trainer());
      check_same(plan, trainer_ranks.front(), participant.plan(), rank);
    }
  }
  if (trainers.empty()) {
    refuse("every member only hosts a shard, and none trains");
  }
  if (shards.empty()) {
    shards = std::move(with_trainers);
  }

  const std::int64_t size = weight_count(plan);
  const std::int64_t blocks = (size + block_size - 1) / block_size;
  shards.resize(std::clamp<std::int64_t>(blocks, 1, std::ssize(shards)));
  for (std::int64_t index = 0; index < std::ssize(shards); ++index) {
    const share part{blocks, std::ssize(shards), index};
    shards[index].first = part.first * block_size;
    shards[index].count = std::min(part.count * block_size, size - shards[index].first);
  }
}

bool cast_list::has_shard_on(int rank) const {
  return std::ranges::count(shards, rank, &shard::rank) > 0;
}

}  // namespace troupe
