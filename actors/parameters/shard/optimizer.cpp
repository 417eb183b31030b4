#include <troupe/actors/parameters/shard/optimizer.hpp>
#include <troupe/kernels/programs/attribute.hpp>
#include <troupe/messages/text/fail.hpp>
#include <troupe/messages/text/spelling.hpp>

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>

namespace troupe {
namespace {

using attribute_list = google::protobuf::RepeatedPtrField<proto::Attribute>;

std::vector<argument> with_variables(const operator_schema& schema, const optimizer_step& step, double rate,
                                     std::vector<argument> arguments) {
  auto variable = step.variables.begin();
  for (std::string& slot : optimizer_slots(schema)) {
    arguments.push_back({std::move(slot), *variable++});
  }
  arguments.insert(arguments.end(), {{"Gradients", step.gradients},
                                     {"positions", step.positions},
                                     {"Copies", step.copies},
                                     {"rate", rate},
                                     {"divisor", step.divisor},
                                     {"step", step.number}});
  return arguments;
}

/// The settings with the schema's types and in its order. Throws unless the operator takes them.
attribute_list check_settings(const operator_schema& schema, double rate,
                              const std::vector<argument>& settings) {
  constexpr std::array<std::string_view, 5> given_by_shards{"positions", "rate", "divisor", "step", "rows"};
  std::vector<std::string> known;
  for (const attribute_rule& rule : schema.attributes()) {
    if (std::ranges::count(given_by_shards, rule.name()) == 0) {
      known.push_back(rule.name());
    }
  }
  for (const argument& setting : settings) {
    if (std::ranges::count(known, setting.name) == 0) {
      refuse("{} has no setting '{}'{}", schema.type(), setting.name, suggest(setting.name, known));
    }
  }
  const optimizer_step any{.variables = optimizer_slots(schema), .gradients = {"gradient"}};
  const operator_descriptor sample = make_descriptor(schema, with_variables(schema, any, rate, settings));
  attribute_list checked;
  for (const proto::Attribute& attribute : sample.attributes()) {
    if (std::ranges::count(settings, attribute.name(), &argument::name) > 0) {
      *checked.Add() = attribute;
    }
  }
  return checked;
}

double usual_rate(std::string_view type) {
  if (type == "adam" || type == "adamw") {
    return 0.001;
  }
  return type == "adadelta" ? 1 : 0.01;
}

void set_schedule(proto::Optimizer& checked, const optimizer_options& options,
                  std::optional<std::int64_t> steps) {
  if (options.warm_up < 0 || options.period < 0) {
    refuse("an optimizer's 'warm_up' and 'period' must not be negative");
  }
  checked.set_schedule(static_cast<std::uint32_t>(options.schedule));
  checked.set_warm_up(options.warm_up);
  if (options.schedule == rate_schedule::constant) {
    return;
  }
  if (options.period == 0 && (options.schedule == rate_schedule::step || !steps)) {
    refuse("this rate schedule needs a 'period', in steps");
  }
  checked.set_period(options.period > 0 ? options.period
                                        : std::max<std::int64_t>(*steps - options.warm_up, 1));
  if (options.schedule == rate_schedule::step) {
    if (std::isnan(options.factor) || options.factor < 0 || options.factor > 1) {
      refuse("an optimizer's 'factor' must be from 0 to 1, not {}", options.factor);
    }
    checked.set_factor(options.factor);
  }
}

void change_settings(proto::Push::Settings& now, const operator_schema& schema,
                     std::vector<argument> settings) {
  if (const auto rate = std::ranges::find(settings, "rate", &argument::name); rate != settings.end()) {
    now.set_rate(
        std::get<double>(value_of(make_attribute("rate", proto::Attribute::DOUBLE, rate->value)).value));
    settings.erase(rate);
  }
  for (const proto::Attribute& earlier : now.changed()) {
    if (std::ranges::count(settings, earlier.name(), &argument::name) == 0) {
      settings.push_back({earlier.name(), value_of(earlier)});
    }
  }
  *now.mutable_changed() = check_settings(schema, now.rate(), settings);
}

}  // namespace

bool is_optimizer(const operator_schema& schema) {
  return find_named(schema.inputs(), "Gradients") != nullptr && schema.outputs_size() > 0 &&
         schema.outputs(0).name() == "Weights";
}

std::vector<std::string> optimizer_slots(const operator_schema& schema) {
  std::vector<std::string> names;
  for (const auto& slot : schema.outputs()) {
    if (slot.in_place()) {
      names.push_back(slot.name());
    }
  }
  return names;
}

proto::Optimizer check_optimizer(const optimizer_options& options, const operator_registry& operators,
                                 std::optional<std::int64_t> steps) {
  const operator_schema& schema = optimizer_schema(options.type, operators);
  if (!is_optimizer(schema)) {
    refuse("operator {} is not an optimizer", options.type);
  }
  proto::Optimizer checked;
  checked.set_type(options.type);
  checked.set_rate(options.rate.value_or(usual_rate(options.type)));
  checked.set_group(options.group);
  set_schedule(checked, options, steps);
  for (const proto::Attribute& setting : check_settings(schema, checked.rate(), options.settings)) {
    const attribute_rule& rule = *find_named(schema.attributes(), setting.name());
    if (!rule.has_default_value() || value_of(rule.default_value()).value != value_of(setting).value) {
      *checked.add_settings() = setting;
    }
  }
  return checked;
}

std::string to_string(const proto::Optimizer& optimizer) {
  std::string text = fmt::format("{}, rate {}", optimizer.type(), optimizer.rate());
  if (optimizer.warm_up() > 0) {
    text += fmt::format(", warm-up of {} steps", optimizer.warm_up());
  }
  const auto schedule = static_cast<rate_schedule>(optimizer.schedule());
  if (schedule == rate_schedule::step) {
    text += fmt::format(", times {} every {} steps", optimizer.factor(), optimizer.period());
  } else if (schedule != rate_schedule::constant) {
    text += fmt::format(", {} over {} steps", schedule == rate_schedule::cosine ? "cosine" : "linear",
                        optimizer.period());
  }
  for (const proto::Attribute& setting : optimizer.settings()) {
    text += fmt::format(", {} {}", setting.name(), to_string(value_of(setting)));
  }
  return optimizer.group().empty() ? text : fmt::format("{}, in group '{}'", text, optimizer.group());
}

double rate_at(const proto::Optimizer& optimizer, std::int64_t step) {
  if (step < optimizer.warm_up()) {
    return optimizer.rate() * static_cast<double>(step + 1) / static_cast<double>(optimizer.warm_up());
  }
  const std::int64_t since = step - optimizer.warm_up();
  const auto period = static_cast<double>(optimizer.period());
  const auto passed = static_cast<double>(std::min(since, optimizer.period()));
  switch (static_cast<rate_schedule>(optimizer.schedule())) {
    case rate_schedule::cosine:
      return optimizer.rate() * (1 + std::cos(std::numbers::pi * passed / period)) / 2;
    case rate_schedule::linear:
      return optimizer.rate() * (period - passed) / period;
    case rate_schedule::step:
      return optimizer.rate() * std::pow(optimizer.factor(), since / optimizer.period());
    case rate_schedule::constant:
      break;
  }
  return optimizer.rate();
}

void add_settings(proto::Push& push, const catalog& contents, std::int64_t step,
                  std::span<const group_settings> changes, const operator_registry& operators) {
  const auto& optimizers = contents.wire().optimizers();
  for (const proto::Optimizer& optimizer : optimizers) {
    push.add_settings()->set_rate(rate_at(optimizer, step));
  }
  for (const auto& [group, settings] : changes) {
    for (const int i : contents.optimizers_in(group)) {
      change_settings(*push.mutable_settings(i), optimizer_schema(optimizers[i].type(), operators), settings);
    }
  }
}

void check_change(const catalog& contents, std::int64_t step, const group_settings& change,
                  const operator_registry& operators) {
  for (const int i : contents.optimizers_in(change.group)) {
    const proto::Optimizer& optimizer = contents.wire().optimizers(i);
    proto::Push::Settings trial;
    trial.set_rate(rate_at(optimizer, step));
    change_settings(trial, optimizer_schema(optimizer.type(), operators), change.settings);
  }
}

operator_descriptor optimizer_step::describe(const operator_schema& schema, const proto::Optimizer& optimizer,
                                             const proto::Push::Settings& now) const {
  std::vector<argument> settings;
  for (const attribute_list* list : {&now.changed(), &optimizer.settings()}) {
    for (const proto::Attribute& setting : *list) {
      if (std::ranges::count(settings, setting.name(), &argument::name) == 0) {
        settings.push_back({setting.name(), value_of(setting)});
      }
    }
  }
  return make_descriptor(schema, with_variables(schema, *this, now.rate(), std::move(settings)));
}

}  // namespace troupe
