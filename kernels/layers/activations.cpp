#include <troupe/kernels/backward.hpp>
#include <troupe/kernels/cpu/simd.hpp>
#include <troupe/kernels/device_backend.hpp>
#include <troupe/kernels/operators/built_in.hpp>

#include <algorithm>
#include <cmath>

namespace troupe {
namespace {

/// Adds the operator `type`, which applies `function`, and `type`_grad, where `derivative(out, d_out)` gives
/// the input's gradient.
template <class Function, class Derivative>
void add_activation(operator_registry& registry, const std::string& type, const std::string& formula,
                    Function function, Derivative derivative) {
  const auto forward = [function](operands<array_view>& views, device_backend& device) {
    const std::span input = views.input("X").values<const float>();
    const std::span output = views.output("Out").values<float>();
    device.for_each_part(std::ssize(input), cpu::part_size, [&](std::int64_t first, std::int64_t count) {
      std::ranges::transform(input.subspan(first, count), output.begin() + first, function);
    });
  };
  const auto backward = [derivative](operands<array_view>& views, device_backend& device) {
    const std::span output = views.input("Out").values<const float>();
    const std::span upstream = views.input("dOut").values<const float>();
    const std::span gradient = views.output("dX").values<float>();
    device.for_each_part(std::ssize(output), cpu::part_size, [&](std::int64_t first, std::int64_t count) {
      std::transform(&output[first], &output[first] + count, &upstream[first], &gradient[first], derivative);
    });
  };

  registry.add({.schema = schema_builder{type, fmt::format("Applies {} to each element.", formula)}
                              .input("X", "float32 of any shape.")
                              .output("Out", "The result."),
                .infer =
                    [](operands<array_spec>& specs) {
                      expect_float32("X", specs.input("X"));
                      specs.output("Out") = specs.input("X");
                    },
                .kernels = {{"CPU", forward}},
                .gradient =
                    [type](derivation& pass) {
                      pass.add(type + "_grad", {{"Out", pass.forward().outputs("Out")},
                                                {"dOut", pass.output_gradient("Out")},
                                                {"dX", pass.input_gradients("X")}});
                    }});
  registry.add({.schema = schema_builder{type + "_grad", fmt::format("The gradient of {}.", type)}
                              .input("Out", fmt::format("As {} gave it.", type))
                              .input("dOut", "The gradient of Out.")
                              .output("dX", "The gradient of X."),
                .infer =
                    [](operands<array_spec>& specs) {
                      expect_float32("Out", specs.input("Out"));
                      expect_spec("dOut", specs.input("dOut"), specs.input("Out"));
                      specs.output("dX") = specs.input("Out");
                    },
                .kernels = {{"CPU", backward}}});
}

}  // namespace

void add_activations(operator_registry& registry) {
  add_activation(
      registry, "relu", "max(x, 0)", [](float x) { return x < 0 ? 0.0F : x; },  // NaN stays NaN.
      [](float out, float upstream) { return out > 0 ? upstream : 0.0F; });
  add_activation(
      registry, "tanh", "tanh(x)", [](float x) { return std::tanh(x); },
      [](float out, float upstream) { return upstream * (1 - (out * out)); });
  add_activation(
      registry, "sigmoid", "1 / (1 + exp(-x))", [](float x) { return 1 / (1 + std::exp(-x)); },
      [](float out, float upstream) { return upstream * out * (1 - out); });
}

}  // namespace troupe
