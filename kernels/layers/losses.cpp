// Losses. Each gives one value per sample, and leaves in the temporary Slope the derivative of that value for
// each score. So one operator, loss_grad, serves as the gradient of all.

#include <troupe/kernels/backward.hpp>
#include <troupe/kernels/device_backend.hpp>
#include <troupe/kernels/operators/built_in.hpp>

#include <algorithm>
#include <cmath>

namespace troupe {
namespace {

using row = std::span<float>;
using const_row = std::span<const float>;

void infer_loss(operands<array_spec>& specs, bool takes_targets) {
  const array_spec& scores = specs.input("X");
  expect_matrix("X", scores);
  if (scores.shape[1] == 0) {
    refuse("'X' has no columns");
  }
  const bool targets = takes_targets && is_float(specs.input("Label").type);
  expect_spec("Label", specs.input("Label"),
              targets ? scores : array_spec{element_type::int64, {scores.shape[0]}});
  specs.output("Loss") = {element_type::float32, {scores.shape[0]}};
  specs.output("Slope") = scores;
}

std::size_t class_of(const array_view& labels, std::size_t sample, std::size_t classes) {
  const std::int64_t label = labels.values<const std::int64_t>()[sample];
  if (label < 0 || std::cmp_greater_equal(label, classes)) {
    refuse("label {} of sample {} is not one of {} classes", label, sample, classes);
  }
  return static_cast<std::size_t>(label);
}

float cross_entropy(const_row scores, const array_view& labels, std::size_t sample, row slope) {
  const std::size_t label = class_of(labels, sample, scores.size());
  const float largest = std::ranges::max(scores);
  float total = 0;
  for (std::size_t i = 0; i < scores.size(); ++i) {
    slope[i] = std::exp(scores[i] - largest);
    total += slope[i];
  }
  for (float& share : slope) {
    share /= total;
  }
  slope[label] -= 1;
  return std::log(total) - (scores[label] - largest);
}

float squared_error(const_row scores, const array_view& labels, std::size_t sample, row slope) {
  if (is_float(labels.type())) {
    std::ranges::copy(labels.values<const float>().subspan(sample * scores.size(), scores.size()),
                      slope.begin());
  } else {
    std::ranges::fill(slope, 0.0F);
    slope[class_of(labels, sample, scores.size())] = 1;
  }
  const auto width = static_cast<float>(scores.size());
  float total = 0;
  for (std::size_t i = 0; i < scores.size(); ++i) {
    const float difference = scores[i] - slope[i];
    total += difference * difference;
    slope[i] = 2 * difference / width;
  }
  return total / width;
}

template <auto SampleLoss>
void run_loss(operands<array_view>& views, device_backend& /*device*/) {
  const const_row scores = views.input("X").values<const float>();
  const auto width = static_cast<std::size_t>(views.input("X").shape()[1]);
  const array_view& labels = views.input("Label");
  const row losses = views.output("Loss").values<float>();
  const row slopes = views.output("Slope").values<float>();
  for (std::size_t sample = 0; sample < losses.size(); ++sample) {
    losses[sample] = SampleLoss(scores.subspan(sample * width, width), labels, sample,
                                slopes.subspan(sample * width, width));
  }
}

void derive_loss(derivation& pass) {
  const auto add = [&](const std::string& target, double sign) {
    pass.add("loss_grad", {{"Slope", pass.forward().outputs("Slope")},
                           {"dLoss", pass.output_gradient("Loss")},
                           {"dX", target},
                           {"factor", sign}});
  };
  add(pass.input_gradients("X").front(), 1);
  add(pass.input_gradients("Label").front(), -1);  // Only targets of squared error ever need one.
}

operator_schema loss_schema(std::string type, std::string comment, std::string label_comment) {
  return schema_builder{std::move(type), std::move(comment)}
      .input("X", "Scores, float32 [samples, classes].")
      .input("Label", std::move(label_comment))
      .output("Loss", "float32 [samples].")
      .output("Slope", "The derivative of each sample's loss for each of its scores.", {.temporary = true});
}

void run_gradient(operands<array_view>& views, device_backend& /*device*/) {
  const const_row slopes = views.input("Slope").values<const float>();
  const const_row upstream = views.input("dLoss").values<const float>();
  const row gradient = views.output("dX").values<float>();
  const auto width = static_cast<std::size_t>(views.input("Slope").shape()[1]);
  const auto factor = static_cast<float>(views.op.attribute<double>("factor"));
  for (std::size_t sample = 0; sample < upstream.size(); ++sample) {
    for (std::size_t i = sample * width; i < (sample + 1) * width; ++i) {
      gradient[i] = slopes[i] * (upstream[sample] * factor);
    }
  }
}

}  // namespace

void add_losses(operator_registry& registry) {
  registry.add(
      {.schema = loss_schema("softmax_cross_entropy",
                             "The negative logarithm of the softmax probability of each sample's class.",
                             "Classes, int64 [samples]."),
       .infer = [](operands<array_spec>& specs) { infer_loss(specs, false); },
       .kernels = {{"CPU", run_loss<cross_entropy>}},
       .gradient = derive_loss});
  registry.add({.schema = loss_schema(
                    "mean_squared_error", "The mean squared difference of each row from its target.",
                    "Targets shaped like X, or classes, int64 [samples], that stand for one-hot rows."),
                .infer = [](operands<array_spec>& specs) { infer_loss(specs, true); },
                .kernels = {{"CPU", run_loss<squared_error>}},
                .gradient = derive_loss});
  registry.add(
      {.schema = schema_builder{"loss_grad", "The gradient of either loss."}
                     .input("Slope", "As the loss gave it.")
                     .input("dLoss", "The gradient of Loss.")
                     .output("dX", "Each row of Slope times its dLoss and the factor.")
                     .attribute("factor", proto::Attribute::DOUBLE,
                                "1 for the gradient of X, -1 for that of targets.", {.default_value = 1}),
       .infer =
           [](operands<array_spec>& specs) {
             expect_matrix("Slope", specs.input("Slope"));
             expect_spec("dLoss", specs.input("dLoss"),
                         {element_type::float32, {specs.input("Slope").shape[0]}});
             specs.output("dX") = specs.input("Slope");
           },
       .kernels = {{"CPU", run_gradient}}});
}

}  // namespace troupe
