// The optimizers as operators. All have the same shape, which is what a parameter shard relies on: the input
// Gradients; outputs Weights, one more in place for each array of state, and Copies; and the attributes rate,
// step, divisor and positions.

#include <troupe/kernels/cpu/ieee_mode.hpp>
#include <troupe/kernels/cpu/simd.hpp>
#include <troupe/kernels/device_backend.hpp>
#include <troupe/kernels/operators/built_in.hpp>
#include <troupe/messages/copy_bytes.hpp>

#include <cmath>
#include <limits>

namespace troupe {
namespace {

using proto::Attribute;

struct state_slot {
  const char* name;
  const char* comment;
};

struct optimizer_family {
  const char* type;
  const char* comment;
  update_rule rule;
  std::vector<state_slot> state;
  double weight_decay = 0;
  std::function<void(schema_builder&)> add_settings = [](schema_builder&) {};
};

void add_decay_rate(schema_builder& schema, const char* name, const char* of, double value) {
  schema.attribute(name, Attribute::DOUBLE, fmt::format("The share of {} that a step keeps.", of),
                   {.default_value = value, .at_least = 0, .below = 1});
}

void add_epsilon(schema_builder& schema, double value) {
  schema.attribute("epsilon", Attribute::DOUBLE, "Keeps the division away from zero.",
                   {.default_value = value, .at_least = 0});
}

void add_adam_settings(schema_builder& schema) {
  add_decay_rate(schema, "beta1", "Mean", 0.9);
  add_decay_rate(schema, "beta2", "MeanSquare", 0.999);
  add_epsilon(schema, 1e-8);
}

std::vector<optimizer_family> families() {
  const state_slot mean{"Mean", "The running mean of the gradient."};
  const state_slot mean_square{"MeanSquare", "The running mean of the gradient's square."};
  return {{"sgd", "One step of plain gradient descent.", update_rule::sgd, {}},
          {"momentum",
           "One step of gradient descent with momentum.",
           update_rule::momentum,
           {{"Velocity", "The decaying sum of the gradients."}},
           0,
           [](schema_builder& schema) {
             add_decay_rate(schema, "momentum", "Velocity", 0.9);
             schema.attribute("nesterov", Attribute::BOOL, "Whether to use Nesterov's form.",
                              {.default_value = false});
           }},
          {"adagrad",
           "One step of Adagrad.",
           update_rule::adagrad,
           {{"SquareSum", "The sum of the gradients' squares."}},
           0,
           [](schema_builder& schema) { add_epsilon(schema, 1e-10); }},
          {"adadelta",
           "One step of Adadelta.",
           update_rule::adadelta,
           {mean_square, {"MeanSquareStep", "The running mean of the step's square."}},
           0,
           [](schema_builder& schema) {
             add_decay_rate(schema, "rho", "each running mean", 0.9);
             add_epsilon(schema, 1e-6);
           }},
          {"rmsprop",
           "One step of RMSProp.",
           update_rule::rmsprop,
           {mean_square},
           0,
           [](schema_builder& schema) {
             add_decay_rate(schema, "alpha", "MeanSquare", 0.99);
             add_epsilon(schema, 1e-8);
           }},
          {"adam", "One step of Adam.", update_rule::adam, {mean, mean_square}, 0, add_adam_settings},
          {"adamw",
           "One step of Adam with decoupled weight decay.",
           update_rule::adamw,
           {mean, mean_square},
           0.01,
           add_adam_settings}};
}

operator_schema schema_of(const optimizer_family& family) {
  schema_builder schema{family.type, family.comment};
  add_gradients(schema);
  schema.output("Weights", "float32 or float64, like all the other arrays.", {.in_place = true});
  for (const auto& [name, comment] : family.state) {
    schema.output(name, fmt::format("{} Starts as zeros.", comment), {.in_place = true});
  }
  constexpr double largest = std::numeric_limits<float>::max();
  schema.output("Copies", "Each gets the new weights, in the same pass.", {.list = true, .optional = true})
      .attribute("rate", Attribute::DOUBLE, "The learning rate.", {.at_least = 0, .at_most = largest})
      .attribute("step", Attribute::INT64, "The number of this step, counted from 1.",
                 {.default_value = 1, .at_least = 1})
      .attribute("weight_decay", Attribute::DOUBLE, "The strength of the pull towards zero.",
                 {.default_value = family.weight_decay, .at_least = 0});
  family.add_settings(schema);
  return schema;
}

void infer_update(operands<array_spec>& specs) {
  const array_spec weights = specs.output("Weights");
  check_gradients(specs, "Weights", weights);
  std::ranges::fill(specs.outputs("Copies"), weights);
  for (std::size_t position = 0; position < specs.all_outputs.size(); ++position) {
    expect_spec(specs.op.slot_of_output(position).name(), specs.all_outputs[position], weights);
  }
}

/// By squaring, because std::pow differs in the last bit between machines.
double power(double base, std::int64_t exponent) {
  double product = 1;
  for (; exponent > 0; exponent /= 2, base *= base) {
    product *= exponent % 2 == 1 ? base : 1;
  }
  return product;
}

template <class T>
update_constants<T> constants_of(update_rule rule, const operation& op) {
  const cpu::ieee_mode mode;
  const auto setting = [&](std::string_view name) { return op.attribute<double>(name); };
  double rate = setting("rate");
  const double weight_decay = setting("weight_decay");
  const double decay = rule == update_rule::adamw ? 1 - (rate * weight_decay) : weight_decay;
  const double epsilon = rule >= update_rule::adagrad ? setting("epsilon") : 0;
  double keep_first = 0;
  double keep_second = 0;
  double root_scale = 1;
  if (rule == update_rule::momentum) {
    keep_first = setting("momentum");
  } else if (rule == update_rule::adadelta) {
    keep_first = setting("rho");
  } else if (rule == update_rule::rmsprop) {
    keep_first = setting("alpha");
  } else if (rule >= update_rule::adam) {
    const auto step = op.attribute<std::int64_t>("step");
    keep_first = setting("beta1");
    keep_second = setting("beta2");
    rate /= 1 - power(keep_first, step);
    root_scale = 1 / std::sqrt(1 - power(keep_second, step));
  }
  const auto round = [](double value) { return static_cast<T>(value); };
  const T divisor = round(setting("divisor"));
  int exponent = 0;
  const bool multiplies = std::frexp(divisor, &exponent) == 0.5 && std::abs(exponent) < 100;
  return {.divisor = multiplies ? 1 / divisor : divisor,
          .rate = round(rate),
          .decay = round(decay),
          .epsilon = round(epsilon),
          .keep_first = round(keep_first),
          .take_first = round(1 - keep_first),
          .keep_second = round(keep_second),
          .take_second = round(1 - keep_second),
          .root_scale = round(root_scale),
          .has_decay = weight_decay != 0,
          .multiplies = multiplies};
}

template <class T>
void run_update_of(update_rule rule, operands<array_view>& views, device_backend& device) {
  std::vector<const T*> gradients;
  gradients.reserve(views.all_inputs.size());
  for (const array_view& view : views.all_inputs) {
    gradients.push_back(view.values<const T>().data());
  }
  std::vector<T*> copies;
  for (const array_view& view : views.outputs("Copies")) {
    if (view.size() > 0) {
      copies.push_back(view.values<T>().data());
    }
  }
  const auto state = [&](int index) {
    return index < state_count(rule) ? views.all_outputs[index + 1].values<T>().data() : nullptr;
  };
  const sum_tree tree = tree_of_gradients(views);
  const bool nesterov = rule == update_rule::momentum && views.op.attribute<bool>("nesterov");
  const std::span weights = views.output("Weights").values<T>();
  const cpu::weight_update<T> work{.rule = nesterov ? update_rule::nesterov : rule,
                                   .constants = constants_of<T>(rule, views.op),
                                   .tree = tree,
                                   .gradients = gradients,
                                   .weights = weights.data(),
                                   .state = {state(0), state(1)},
                                   .copies = copies,
                                   .streaming = weights.size_bytes() >= streaming_size};
  device.for_each_part(std::ssize(weights), cpu::part_size,
                       [&](std::int64_t first, std::int64_t count) { cpu::update(work, first, count); });
}

void run_update(update_rule rule, operands<array_view>& views, device_backend& device) {
  const bool wide = views.output("Weights").type() == element_type::float64;
  (wide ? run_update_of<double> : run_update_of<float>)(rule, views, device);
}

}  // namespace

void add_gradients(schema_builder& schema) {
  schema.input("Gradients", "Partial sums, which are added in the fixed tree order.", {.list = true})
      .attribute("divisor", Attribute::DOUBLE, "The summed gradient is divided by this.",
                 {.default_value = 1, .at_least = 0})
      .attribute(
          "positions", Attribute::INT64S,
          "For each partial sum, the position of its first term in the tree. Empty means 0, 1, 2 and so on.",
          {.default_value = std::vector<int>{}, .at_least = 0});
}

void check_gradients(const operands<array_spec>& specs, std::string_view slot, const array_spec& model) {
  if (model.type != element_type::float64) {
    expect_float32(slot, model);
  }
  for (const array_spec& gradient : specs.all_inputs) {
    expect_spec("Gradients", gradient, model);
  }
  const std::size_t positions = specs.op.attribute<std::vector<std::int64_t>>("positions").size();
  if (positions != 0 && positions != specs.all_inputs.size()) {
    refuse("'positions' has {} entries for {} gradients", positions, specs.all_inputs.size());
  }
  if (specs.op.attribute<double>("divisor") == 0) {
    refuse("'divisor' must not be 0");
  }
}

sum_tree tree_of_gradients(const operands<array_view>& views) {
  const auto positions = views.op.attribute<std::vector<std::int64_t>>("positions");
  return positions.empty() ? sum_tree{views.all_inputs.size()} : sum_tree{positions};
}

void add_optimizers(operator_registry& registry) {
  for (const optimizer_family& family : families()) {
    registry.add({.schema = schema_of(family),
                  .infer = infer_update,
                  .kernels = {{"CPU", std::bind_front(run_update, family.rule)}}});
  }
}

}  // namespace troupe
