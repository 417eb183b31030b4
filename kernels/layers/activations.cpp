#include <troupe/kernels/backward.hpp>
#include <troupe/kernels/cpu/simd.hpp>
#include <troupe/kernels/device_backend.hpp>
#include <troupe/kernels/gpu/backend.hpp>
#include <troupe/kernels/operators/built_in.hpp>

#include <algorithm>

namespace troupe {
namespace {

/// With `upstream` it gives the gradient, and `source` is the activation's output.
void activate_on_gpu(activation kind, const array_view& source, const float* upstream,
                     const array_view& target, device_backend& device) {
  if (source.size() > 0) {
    gpu::backend::of(device).run(
        gpu::activation_launch{kind, floats_of(source), upstream, writable_floats_of(target), source.size()});
  }
}

/// Adds the operators `type` and `type`_grad.
template <activation Kind>
void add_activation(operator_registry& registry, const std::string& type, const std::string& formula) {
  const auto forward = [](operands<array_view>& views, device_backend& device) {
    const std::span input = views.input("X").values<const float>();
    const std::span output = views.output("Out").values<float>();
    device.for_each_part(std::ssize(input), cpu::part_size, [&](std::int64_t first, std::int64_t count) {
      std::ranges::transform(input.subspan(first, count), output.begin() + first,
                             [](float x) { return activate(Kind, x); });
    });
  };
  const auto backward = [](operands<array_view>& views, device_backend& device) {
    const std::span output = views.input("Out").values<const float>();
    const std::span upstream = views.input("dOut").values<const float>();
    const std::span gradient = views.output("dX").values<float>();
    device.for_each_part(std::ssize(output), cpu::part_size, [&](std::int64_t first, std::int64_t count) {
      std::transform(&output[first], &output[first] + count, &upstream[first], &gradient[first],
                     [](float out, float slope) { return activation_gradient(Kind, out, slope); });
    });
  };

  const auto gpu_forward = [](operands<array_view>& views, device_backend& device) {
    activate_on_gpu(Kind, views.input("X"), nullptr, views.output("Out"), device);
  };
  const auto gpu_backward = [](operands<array_view>& views, device_backend& device) {
    activate_on_gpu(Kind, views.input("Out"), floats_of(views.input("dOut")), views.output("dX"), device);
  };

  registry.add({.schema = schema_builder{type, fmt::format("Applies {} to each element.", formula)}
                              .input("X", "float32 of any shape.")
                              .output("Out", "The result."),
                .infer =
                    [](operands<array_spec>& specs) {
                      expect_float32("X", specs.input("X"));
                      specs.output("Out") = specs.input("X");
                    },
                .kernels = {{"CPU", forward}, {"GPU", gpu_forward}},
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
                .kernels = {{"CPU", backward}, {"GPU", gpu_backward}}});
}

}  // namespace

void add_activations(operator_registry& registry) {
  add_activation<activation::relu>(registry, "relu", "max(x, 0)");
  add_activation<activation::tanh>(registry, "tanh", "tanh(x)");
  add_activation<activation::sigmoid>(registry, "sigmoid", "1 / (1 + exp(-x))");
}

}  // namespace troupe
