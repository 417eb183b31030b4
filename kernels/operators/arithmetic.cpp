// Element-wise operators for every element type.

#include <troupe/kernels/backward.hpp>
#include <troupe/kernels/convert.hpp>
#include <troupe/kernels/cpu/ieee_mode.hpp>
#include <troupe/kernels/cpu/simd.hpp>
#include <troupe/kernels/device_backend.hpp>
#include <troupe/kernels/gpu/arithmetic.hpp>
#include <troupe/kernels/operators/built_in.hpp>

#include <algorithm>
#include <cstring>

namespace troupe {
namespace {

using proto::Attribute;

void reduce_all(reduce_op op, std::span<const array_view> inputs, const array_view& output,
                device_backend& device) {
  std::vector<const std::byte*> starts;
  std::ranges::transform(inputs, std::back_inserter(starts), &array_view::data);
  const sum_tree tree{starts.size()};
  const cpu::reduction work{op, output.type(), tree, starts, output.writable_data()};
  device.for_each_part(output.size(), cpu::part_size,
                       [&](std::int64_t first, std::int64_t count) { cpu::reduce(work, first, count); });
}

/// Gives each input in `slot` the gradient of the output "Out", times `factor`.
void pass_gradient(derivation& pass, std::string_view slot, double factor) {
  for (const std::string& target : pass.input_gradients(slot)) {
    pass.add("scale", {{"X", pass.output_gradient("Out")}, {"Out", target}, {"factor", factor}});
  }
}

operator_definition define_add_two() {
  return {.schema = schema_builder{"add_two", "Adds two arrays of one type and shape. Integers wrap."}
                        .input("X", "The first term.")
                        .input("Y", "The second term.")
                        .output("Out", "X + Y."),
          .infer =
              [](operands<array_spec>& specs) {
                expect_spec("Y", specs.input("Y"), specs.input("X"));
                specs.output("Out") = specs.input("X");
              },
          .kernels = {{"CPU",
                       [](operands<array_view>& views, device_backend& device) {
                         reduce_all(reduce_op::sum, views.all_inputs, views.output("Out"), device);
                       }},
                      {"GPU",
                       [](operands<array_view>& views, device_backend& device) {
                         gpu::reduce(gpu::backend::of(device), reduce_op::sum, views.all_inputs,
                                     views.output("Out"));
                       }}},
          .gradient =
              [](derivation& pass) {
                pass_gradient(pass, "X", 1);
                pass_gradient(pass, "Y", 1);
              }};
}

reduce_op reduce_op_of(const operation& op) {
  const auto* name = std::ranges::find(detail::reduce_op_names, op.attribute<std::string>("op"));
  return static_cast<reduce_op>(name - detail::reduce_op_names.begin());
}

void infer_reduce(operands<array_spec>& specs) {
  for (const array_spec& spec : specs.inputs("X")) {
    expect_spec("X", spec, specs.input("X"));
  }
  cpu::check_reduction(reduce_op_of(specs.op), specs.input("X").type);
  specs.output("Out") = specs.input("X");
}

void derive_reduce(derivation& pass) {
  const reduce_op op = reduce_op_of(pass.forward());
  if (op != reduce_op::sum && op != reduce_op::average) {
    refuse("only 'sum' and 'average' have a gradient");
  }
  const auto count = static_cast<double>(pass.forward().input_range("X").count);
  pass_gradient(pass, "X", op == reduce_op::sum ? 1 : 1 / count);
}

operator_definition define_reduce() {
  return {
      .schema =
          schema_builder{"reduce",
                         "Combines arrays element by element, in the fixed tree order. 16-bit floats are "
                         "combined as float32 and rounded once. Integers wrap; min and max pass NaN on."}
              .input("X", "Arrays of one type and shape.", {.list = true})
              .output("Out", "The combination.")
              .attribute(
                  "op", Attribute::STRING,
                  "Average is for floats; and, or and xor are for integers. Sum and average have a gradient.",
                  {.default_value = "sum",
                   .allowed = {detail::reduce_op_names.begin(), detail::reduce_op_names.end()}}),
      .infer = infer_reduce,
      .kernels = {{"CPU",
                   [](operands<array_view>& views, device_backend& device) {
                     reduce_all(reduce_op_of(views.op), views.all_inputs, views.output("Out"), device);
                   }},
                  {"GPU",
                   [](operands<array_view>& views, device_backend& device) {
                     gpu::reduce(gpu::backend::of(device), reduce_op_of(views.op), views.all_inputs,
                                 views.output("Out"));
                   }}},
      .gradient = derive_reduce};
}

void run_scale(operands<array_view>& views, device_backend& device) {
  visit(views.input("X").type(), [&]<class T>(T) {
    if constexpr (is_float(element_type_of<T>)) {
      using wide = widened<T>;
      const auto factor = static_cast<wide>(views.op.attribute<double>("factor"));
      const auto source = views.input("X").values<const T>();
      const auto target = views.output("Out").values<T>();
      device.for_each_part(std::ssize(source), cpu::part_size, [=](std::int64_t first, std::int64_t count) {
        const cpu::ieee_mode mode;
        std::ranges::transform(source.subspan(first, count), target.begin() + first,
                               [factor](T value) { return convert<T>(convert<wide>(value) * factor); });
      });
    }
  });
}

void run_scale_on_gpu(operands<array_view>& views, device_backend& device) {
  gpu::scale(gpu::backend::of(device), views.input("X"), views.op.attribute<double>("factor"),
             views.output("Out"));
}

operator_definition define_scale() {
  return {.schema = schema_builder{"scale", "Multiplies an array of floats by a constant."}
                        .input("X", "Floats of any width.")
                        .output("Out", "X * factor.")
                        .attribute("factor", Attribute::DOUBLE, "Rounded to float32 unless X is float64."),
          .infer =
              [](operands<array_spec>& specs) {
                if (!is_float(specs.input("X").type)) {
                  refuse("'X' is {}, but must hold floats", to_string(specs.input("X")));
                }
                specs.output("Out") = specs.input("X");
              },
          .kernels = {{"CPU", run_scale}, {"GPU", run_scale_on_gpu}},
          .gradient =
              [](derivation& pass) { pass_gradient(pass, "X", pass.forward().attribute<double>("factor")); }};
}

void run_cast(operands<array_view>& views, device_backend& device) {
  const array_view& source = views.input("X");
  const array_view& target = views.output("Out");
  device.for_each_part(source.size(), cpu::part_size, [&](std::int64_t first, std::int64_t count) {
    cpu::cast(source.type(), source.data() + (first * size_of(source.type())), target.type(),
              target.writable_data() + (first * size_of(target.type())), count);
  });
}

void run_cast_on_gpu(operands<array_view>& views, device_backend& device) {
  gpu::cast(gpu::backend::of(device), views.input("X"), views.output("Out"));
}

operator_definition define_cast() {
  std::vector<std::string> types;
  types.reserve(detail::element_type_count);
  for (int type = 0; type < detail::element_type_count; ++type) {
    types.emplace_back(to_string(static_cast<element_type>(type)));
  }
  return {
      .schema =
          schema_builder{"cast",
                         "Converts to another element type. To a float type it rounds once, to nearest even. "
                         "From float to integer it drops the fraction, saturates, and turns NaN into 0. "
                         "Between integers it keeps the low bits."}
              .input("X", "Any array.")
              .output("Out", "X in the new type.")
              .attribute("to", Attribute::STRING, "The new type.", {.allowed = types}),
      .infer =
          [](operands<array_spec>& specs) {
            specs.output("Out") = {parse_element_type(specs.op.attribute<std::string>("to")),
                                   specs.input("X").shape};
          },
      .kernels = {{"CPU", run_cast}, {"GPU", run_cast_on_gpu}},
      .gradient =
          [](derivation& pass) {
            const element_type type = pass.spec_of(pass.forward().inputs("X").front()).type;
            pass.add("cast", {{"X", pass.output_gradient("Out")},
                              {"Out", pass.input_gradients("X")},
                              {"to", to_string(type)}});
          }};
}

void run_fill(operands<array_view>& views, device_backend& /*device*/) {
  visit(views.output("Out").type(), [&]<class T>(T) {
    std::ranges::fill(views.output("Out").values<T>(), convert<T>(views.op.attribute<double>("value")));
  });
}

void run_fill_on_gpu(operands<array_view>& views, device_backend& device) {
  std::uint64_t bits = 0;
  visit(views.output("Out").type(), [&]<class T>(T) {
    const T value = convert<T>(views.op.attribute<double>("value"));
    std::memcpy(&bits, &value, sizeof value);
  });
  gpu::fill(gpu::backend::of(device), views.output("Out"), bits);
}

operator_definition define_fill_like() {
  return {
      .schema = schema_builder{"fill_like", "Makes an array of one value."}
                    .input("X", "Gives the type and shape; its elements are not read.")
                    .output("Out", "The array.")
                    .attribute("value", Attribute::DOUBLE, "Converted as cast does.", {.default_value = 0}),
      .infer = [](operands<array_spec>& specs) { specs.output("Out") = specs.input("X"); },
      .kernels = {{"CPU", run_fill}, {"GPU", run_fill_on_gpu}},
      .gradient = [](derivation& pass) { pass_gradient(pass, "X", 0); }};
}

}  // namespace

void add_arithmetic(operator_registry& registry) {
  for (const auto define : {define_add_two, define_reduce, define_scale, define_cast, define_fill_like}) {
    registry.add(define());
  }
}

}  // namespace troupe
