#include <troupe/actors/parameters/client/catalog_builder.hpp>
#include <troupe/actors/parameters/placement/catalog.hpp>
#include <troupe/actors/training/loop/plan.hpp>
#include <troupe/messages/text/fail.hpp>

#include <google/protobuf/util/message_differencer.h>

#include <algorithm>
#include <bit>

namespace troupe {
namespace {

void check_at_least(std::string_view option, std::int64_t value, std::int64_t least) {
  if (value < least) {
    refuse("the training option '{}' must be at least {}, not {}", option, least, value);
  }
}

void check_own_optimizer(const training_options& options) {
  for (const auto& [option, is_given] :
       {std::pair{"clip_norm", options.clip_norm.has_value()},
        {"consistency", !options.consistency.is_sync()},
        {"start_from", !options.start_from.source.empty() && options.tables.empty()}}) {
    if (is_given) {
      refuse("the training option '{}' needs the shards' optimizers, and cannot go with 'own_optimizer'",
             option);
    }
  }
  if (!options.save_state) {
    refuse("the training option 'own_optimizer' needs 'save_state', since the weights are the loop's");
  }
}

void check_sharded(const training_options& options) {
  for (const auto& [option, is_given] :
       {std::pair{"own_optimizer", options.own_optimizer}, {"consistency", !options.consistency.is_sync()}}) {
    if (is_given) {
      refuse("the training option '{}' cannot go with 'shard_weights'", option);
    }
  }
}

const array_spec& checked_spec(const parameter& given, const training_options& options) {
  const array_spec& spec = given.deferred ? given.deferred->spec : given.initial.spec();
  if (master_type(spec.type) != element_type::float32) {
    refuse("parameter '{}' is {}, and training needs float32, float16 or bfloat16", given.name,
           to_string(spec));
  }
  if (given.deferred && (!options.shard_weights || !given.deferred->make)) {
    refuse("the deferred values of '{}' need a function, and the option 'shard_weights'", given.name);
  }
  return spec;
}

}  // namespace

proto::TrainingPlan make_plan(const std::vector<parameter>& parameters, const training_options& options,
                              const operator_registry& operators) {
  check_at_least("steps", options.steps, 0);
  check_at_least("samples", options.samples, options.steps > 0 ? 0 : 1);
  check_at_least("batch", options.batch, 1);
  check_at_least("epochs", options.epochs, 0);
  check_at_least("slices", options.slices, 0);
  check_at_least("checkpoint_every", options.checkpoint_every, 0);
  check_at_least("min_trainers", options.min_trainers, 0);
  check_at_least("copies", options.copies, 1);
  if (options.alignment < 4 || options.alignment > 4096 ||
      !std::has_single_bit(static_cast<std::uint64_t>(options.alignment))) {
    refuse("the training option 'alignment' must be a power of two from 4 to 4096, not {}",
           options.alignment);
  }
  if (options.steps > 0 && options.epochs != 1) {
    refuse("the training options 'steps' and 'epochs' cannot go together");
  }
  if (options.own_optimizer) {
    check_own_optimizer(options);
  }
  if (options.shard_weights) {
    check_sharded(options);
  }
  if (options.gradient_type != element_type::float32 && options.gradient_type != element_type::bfloat16) {
    refuse("the training option 'gradient_type' must be float32 or bfloat16, not {}",
           to_string(options.gradient_type));
  }
  if (options.drop_last && options.samples > 0 && options.samples < options.batch) {
    refuse("'drop_last' leaves no step: there are {} samples, and a batch has {}", options.samples,
           options.batch);
  }
  if (options.checkpoints.folder.empty() && options.checkpoint_every > 0) {
    refuse("the training option 'checkpoint_every' needs a folder in 'checkpoints'");
  }
  if (static_cast<bool>(options.save_state) != static_cast<bool>(options.load_state)) {
    refuse("the training options 'save_state' and 'load_state' go together");
  }
  if (std::int64_t total = 0; __builtin_mul_overflow(options.samples, options.epochs, &total)) {
    refuse("{} epochs of {} samples overflow 64 bits", options.epochs, options.samples);
  }
  if (std::int64_t total = 0; __builtin_mul_overflow(options.batch, options.steps, &total)) {
    refuse("{} steps of {} samples overflow 64 bits", options.steps, options.batch);
  }
  proto::TrainingPlan plan;
  plan.set_steps(options.steps);
  plan.set_state_on_demand(options.save_state && (options.state_on_demand || options.own_optimizer));
  plan.set_samples(options.samples);
  plan.set_batch(options.batch);
  plan.set_epochs(options.epochs);
  plan.set_slices(options.slices);
  plan.set_seed(options.seed);
  plan.set_shuffle(options.shuffle);
  plan.set_drop_last(options.drop_last);
  plan.set_checkpoints(!options.checkpoints.folder.empty());
  plan.set_checkpoint_every(options.checkpoint_every);
  plan.mutable_settings()->insert(options.checkpoints.settings.begin(), options.checkpoints.settings.end());
  plan.set_min_trainers(options.min_trainers);
  plan.set_copies(options.own_optimizer && options.tables.empty() ? 1 : options.copies);
  plan.set_has_state(static_cast<bool>(options.save_state));
  catalog_builder builder{operators, options.optimizer, schedule{plan}.steps()};
  for (const parameter& given : parameters) {
    builder.add(given.name, checked_spec(given, options),
                options.own_optimizer ? optimizer_options{} : given.optimizer);
  }
  std::ranges::for_each(options.tables, [&](const table_options& table) { builder.add(table); });
  *plan.mutable_catalog() = builder.finish(options.consistency, options.clip_norm, options.non_finite);
  plan.mutable_catalog()->set_alignment(options.alignment / size_of(element_type::float32));
  plan.mutable_catalog()->set_returns_sums(options.own_optimizer);
  plan.mutable_catalog()->set_gradient_type(static_cast<std::uint32_t>(options.gradient_type));
  plan.mutable_catalog()->set_shards_weights(options.shard_weights && !parameters.empty());
  return plan;
}

run_settings settings_of(const proto::TrainingPlan& plan) {
  run_settings settings{{"samples", std::to_string(plan.samples())},
                        {"batch", std::to_string(plan.batch())},
                        {"slices", std::to_string(plan.slices())},
                        {"seed", std::to_string(plan.seed())},
                        {"shuffle", plan.shuffle() ? "true" : "false"}};
  if (plan.drop_last()) {
    settings.emplace("drop_last", "true");
  }
  return settings;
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

}  // namespace troupe
