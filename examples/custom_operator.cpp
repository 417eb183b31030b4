// Adds an operator with its kernel and gradient from outside the library, and differentiates through it.

#include <troupe/actors/devices/device_manager.hpp>
#include <troupe/kernels/backward.hpp>

#include <algorithm>
#include <cmath>
#include <iostream>
#include <vector>

namespace {

using troupe::array_spec;
using troupe::array_view;
using troupe::operands;

/// Out = Scale * X ^ exponent. Its gradient is an operator of the same kind.
troupe::operator_definition power() {
  return {
      .schema = troupe::schema_builder{"power", "Raises each element to a power, and scales it."}
                    .input("X", "float32.")
                    .input("Scale", "Like X. It gets no gradient.")
                    .output("Out", "Scale * X ^ exponent.")
                    .attribute("exponent", troupe::proto::Attribute::INT, "The power.", {.at_least = 0}),
      .infer =
          [](operands<array_spec>& specs) {
            if (specs.input("X").type != troupe::element_type::float32 ||
                specs.input("Scale") != specs.input("X")) {
              throw std::invalid_argument{"X and Scale must be float32 of one shape"};
            }
            specs.output("Out") = specs.input("X");
          },
      .kernels = {{"CPU",
                   [](operands<array_view>& views, troupe::device_backend& /*device*/) {
                     const auto exponent = static_cast<float>(views.op.attribute<std::int64_t>("exponent"));
                     std::ranges::transform(
                         views.input("X").values<const float>(), views.input("Scale").values<const float>(),
                         views.output("Out").values<float>().begin(),
                         [=](float x, float scale) { return scale * std::pow(x, exponent); });
                   }}},
      .gradient =
          [](troupe::derivation& pass) {
            const troupe::operation& op = pass.forward();
            const auto exponent = op.attribute<std::int64_t>("exponent");
            const std::string slope = op.outputs("Out").front() + "@SLOPE";
            const std::string unscaled = slope + "@UNSCALED";
            pass.add("power", {{"X", op.inputs("X")},
                               {"Scale", op.inputs("Scale")},
                               {"Out", unscaled},
                               {"exponent", std::max<std::int64_t>(exponent - 1, 0)}});
            pass.add("scale", {{"X", unscaled}, {"Out", slope}, {"factor", exponent}});
            pass.add("power", {{"X", slope},
                               {"Scale", pass.output_gradient("Out")},
                               {"Out", pass.input_gradients("X")},
                               {"exponent", 1}});
          }};
}

}  // namespace

int main() {
  troupe::operator_registry operators = troupe::operator_registry::built_in();
  operators.add(power());

  auto node = troupe::node::join();
  const troupe::device device = troupe::device_manager{node, {.operators = operators}}.open("cpu");
  const std::vector<float> x{1, 2, 3};
  device.write("x", x);
  device.write("scale", std::vector<float>{1, 1, 10});

  std::vector forward{
      operators.describe("power", {{"X", "x"}, {"Scale", "scale"}, {"Out", "y"}, {"exponent", 3}})};
  const array_spec spec = array_view{x}.spec();
  const auto backward =
      troupe::derive_backward(operators, forward, {{"x", spec}, {"scale", spec}}, "y", {"x"});
  device.run(forward);
  device.run(backward);

  for (const std::string& name : {std::string{"y"}, troupe::gradient_name("x")}) {
    std::cout << name << " =";
    const troupe::array values = device.read(name);
    for (const float value : values.values<float>()) {
      std::cout << ' ' << value;
    }
    std::cout << '\n';
  }
}
