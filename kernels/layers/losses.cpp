// Losses. Each gives one value per sample, and leaves in the temporary Slope the derivative of that value for
// each score. So one operator, loss_grad, serves as the gradient of all.

#include <troupe/kernels/backward.hpp>
#include <troupe/kernels/device_backend.hpp>
#include <troupe/kernels/gpu/backend.hpp>
#include <troupe/kernels/operators/built_in.hpp>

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

loss_batch batch_of(bool cross_entropy, operands<array_view>& views) {
  const array_view& labels = views.input("Label");
  const bool targets = is_float(labels.type());
  return {.cross_entropy = cross_entropy,
          .scores = floats_of(views.input("X")),
          .labels = targets ? nullptr : reinterpret_cast<const std::int64_t*>(labels.data()),
          .targets = targets ? floats_of(labels) : nullptr,
          .losses = writable_floats_of(views.output("Loss")),
          .slopes = writable_floats_of(views.output("Slope")),
          .samples = views.input("X").shape()[0],
          .classes = views.input("X").shape()[1]};
}

template <bool CrossEntropy>
void run_loss(operands<array_view>& views, device_backend& /*device*/) {
  const loss_batch batch = batch_of(CrossEntropy, views);
  for (std::int64_t sample = 0; sample < batch.samples; ++sample) {
    if (!batch.evaluate(sample)) {
      refuse("label {} of sample {} is not one of {} classes", batch.labels[sample], sample, batch.classes);
    }
  }
}

template <bool CrossEntropy>
void run_loss_on_gpu(operands<array_view>& views, device_backend& device) {
  if (const loss_batch batch = batch_of(CrossEntropy, views); batch.samples > 0) {
    gpu::backend& queue = gpu::backend::of(device);
    queue.run(gpu::loss_launch{batch, queue.watch([type = views.op.type(), batch](std::int64_t sample) {
                                 refuse("operator {}: the label of sample {} is not one of {} classes", type,
                                        sample, batch.classes);
                               })});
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

void run_gradient_on_gpu(operands<array_view>& views, device_backend& device) {
  if (const array_view& slopes = views.input("Slope"); slopes.size() > 0) {
    gpu::backend::of(device).run(gpu::matrix_launch{
        gpu::matrix_launch::task::scale_rows, floats_of(slopes), floats_of(views.input("dLoss")),
        writable_floats_of(views.output("dX")), slopes.shape()[0], slopes.shape()[1],
        static_cast<float>(views.op.attribute<double>("factor"))});
  }
}

}  // namespace

void add_losses(operator_registry& registry) {
  registry.add(
      {.schema = loss_schema("softmax_cross_entropy",
                             "The negative logarithm of the softmax probability of each sample's class.",
                             "Classes, int64 [samples]."),
       .infer = [](operands<array_spec>& specs) { infer_loss(specs, false); },
       .kernels = {{"CPU", run_loss<true>}, {"GPU", run_loss_on_gpu<true>}},
       .gradient = derive_loss});
  registry.add({.schema = loss_schema(
                    "mean_squared_error", "The mean squared difference of each row from its target.",
                    "Targets shaped like X, or classes, int64 [samples], that stand for one-hot rows."),
                .infer = [](operands<array_spec>& specs) { infer_loss(specs, true); },
                .kernels = {{"CPU", run_loss<false>}, {"GPU", run_loss_on_gpu<false>}},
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
       .kernels = {{"CPU", run_gradient}, {"GPU", run_gradient_on_gpu}}});
}

}  // namespace troupe
