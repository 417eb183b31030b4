// The optimizers as operators. All have the same shape, which is what a parameter shard relies on: the input
// Gradients; outputs Weights, one more in place for each array of state, and Copies; and the attributes rate,
// step, divisor and positions.

#include <troupe/kernels/operators/built_in.hpp>
#include <troupe/kernels/operators/optimizer_kernels.hpp>

#include <algorithm>
#include <limits>
#include <numeric>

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
                 {.default_value = family.weight_decay, .at_least = 0})
      .attribute(
          "rows", Attribute::INT64S,
          "If not empty, only these rows of a matrix change, and Gradients and Copies have one row for each.",
          {.default_value = std::vector<int>{}, .at_least = 0});
  family.add_settings(schema);
  return schema;
}

/// The spec of a gradient for those rows of the weights.
array_spec spec_of_rows(const array_spec& weights, std::vector<std::int64_t> rows) {
  if (weights.shape.size() != 2) {
    refuse("'Weights' is {}, and 'rows' needs a matrix", to_string(weights));
  }
  std::ranges::sort(rows);
  if (rows.back() >= weights.shape[0]) {
    refuse("'rows' has {}, and 'Weights' only {} rows", rows.back(), weights.shape[0]);
  }
  if (const auto twice = std::ranges::adjacent_find(rows); twice != rows.end()) {
    refuse("'rows' has {} twice; sum its gradients first", *twice);
  }
  return {weights.type, {std::ssize(rows), weights.shape[1]}};
}

void infer_update(operands<array_spec>& specs) {
  const array_spec weights = specs.output("Weights");
  auto rows = specs.op.attribute<std::vector<std::int64_t>>("rows");
  const array_spec gradient = rows.empty() ? weights : spec_of_rows(weights, std::move(rows));
  check_gradients(specs, "Weights", gradient);
  for (std::size_t position = 0; position < specs.op.output_range("Copies").first; ++position) {
    expect_spec(specs.op.slot_of_output(position).name(), specs.all_outputs[position], weights);
  }
  std::ranges::fill(specs.outputs("Copies"), gradient);
}

}  // namespace

void add_positions(schema_builder& schema) {
  schema.attribute(
      "positions", Attribute::INT64S,
      "For each partial sum, the position of its first term in the tree. Empty means 0, 1, 2 and so on.",
      {.default_value = std::vector<int>{}, .at_least = 0});
}

void check_positions(const operands<array_spec>& specs) {
  const std::size_t positions = specs.op.attribute<std::vector<std::int64_t>>("positions").size();
  if (positions != 0 && positions != specs.all_inputs.size()) {
    refuse("'positions' has {} entries for {} inputs", positions, specs.all_inputs.size());
  }
}

void add_gradients(schema_builder& schema) {
  schema.input("Gradients", "Partial sums, which are added in the fixed tree order.", {.list = true})
      .attribute("divisor", Attribute::DOUBLE, "The summed gradient is divided by this.",
                 {.default_value = 1, .at_least = 0});
  add_positions(schema);
}

void check_gradients(const operands<array_spec>& specs, std::string_view slot, const array_spec& model) {
  if (model.type != element_type::float64) {
    expect_float32(slot, model);
  }
  for (const array_spec& gradient : specs.all_inputs) {
    expect_spec("Gradients", gradient, model);
  }
  check_positions(specs);
  if (specs.op.attribute<double>("divisor") == 0) {
    refuse("'divisor' must not be 0");
  }
}

std::vector<std::int64_t> positions_of_inputs(const operation& op) {
  auto positions = op.attribute<std::vector<std::int64_t>>("positions");
  if (positions.empty()) {
    positions.resize(op.descriptor().inputs_size());
    std::iota(positions.begin(), positions.end(), 0);
  }
  std::ignore = sum_tree{positions};
  return positions;
}

std::optional<update_rule> built_in_rule(std::string_view type) {
  static const std::vector<optimizer_family> all = families();
  const auto found = std::ranges::find(all, type, [](const auto& one) { return std::string_view{one.type}; });
  return found != all.end() ? std::optional{found->rule} : std::nullopt;
}

void add_optimizers(operator_registry& registry) {
  for (const optimizer_family& family : families()) {
    operator_definition made{.schema = schema_of(family), .infer = infer_update};
    for (const auto& [device_type, prepare] : {std::pair{"CPU", &update_on_cpu}, {"GPU", &update_on_gpu}}) {
      made.kernels[device_type] = [rule = family.rule, prepare = prepare](operands<array_view>& views,
                                                                          device_backend& device) {
        std::vector all = pointers_to(views.all_inputs);
        std::ranges::copy(pointers_to(views.all_outputs), std::back_inserter(all));
        prepare(rule, views.op, all.front()->type())(all, device);
      };
      made.series_kernels[device_type] = [rule = family.rule, prepare = prepare](const operation& op,
                                                                                 element_type type) {
        return op.attribute<std::vector<std::int64_t>>("rows").empty() ? prepare(rule, op, type) : nullptr;
      };
    }
    registry.add(std::move(made));
  }
}

}  // namespace troupe
