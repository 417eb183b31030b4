// Element-wise operators for every element type.

#include <troupe/kernels/arithmetic/convert.hpp>
#include <troupe/kernels/backward.hpp>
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

/// How an operator combines its inputs.
struct combination {
  reduce_op op = reduce_op::sum;
  std::vector<std::int64_t> positions{0, 1};
  std::int64_t divisor = 0;  ///< Of an average.
};

void reduce_on_cpu(const combination& how, operands<array_view>& views, device_backend& device) {
  const array_view& output = views.output("Out");
  std::vector<const std::byte*> starts;
  std::ranges::transform(views.all_inputs, std::back_inserter(starts), &array_view::data);
  std::vector<std::byte*> copies;
  std::ranges::transform(std::span{views.all_outputs}.subspan(1), std::back_inserter(copies),
                         &array_view::writable_data);
  const sum_tree tree{how.positions};
  const cpu::reduction work{.op = how.op,
                            .type = output.type(),
                            .tree = tree,
                            .inputs = starts,
                            .output = output.writable_data(),
                            .leaves = static_cast<std::size_t>(how.divisor),
                            .copies = copies};
  device.for_each_part(output.size(), cpu::part_size,
                       [&](std::int64_t first, std::int64_t count) { cpu::reduce(work, first, count); });
}

void reduce_on_gpu(const combination& how, operands<array_view>& views, device_backend& device) {
  gpu::reduce(gpu::backend::of(device), how.op, {pointers_to(views.all_inputs), how.positions}, how.divisor,
              views.output("Out"));
  for (const array_view& copy : std::span{views.all_outputs}.subspan(1)) {
    gpu::reduce(gpu::backend::of(device), reduce_op::sum,
                {pointers_to(std::span{views.all_outputs}.first(1)), std::vector<std::int64_t>{0}}, 0, copy);
  }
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
          .kernels = {{"CPU", std::bind_front(reduce_on_cpu, combination{})},
                      {"GPU", std::bind_front(reduce_on_gpu, combination{})}},
          .gradient =
              [](derivation& pass) {
                pass_gradient(pass, "X", 1);
                pass_gradient(pass, "Y", 1);
              }};
}

combination combination_of(const operation& op) {
  const auto* name = std::ranges::find(detail::reduce_op_names, op.attribute<std::string>("op"));
  combination how{static_cast<reduce_op>(name - detail::reduce_op_names.begin()), positions_of_inputs(op)};
  if (how.op == reduce_op::average) {
    const auto given = op.attribute<std::int64_t>("divisor");
    how.divisor = given > 0 ? given : op.descriptor().inputs_size();
  }
  return how;
}

void infer_reduce(operands<array_spec>& specs) {
  for (const array_spec& spec : specs.inputs("X")) {
    expect_spec("X", spec, specs.input("X"));
  }
  check_positions(specs);
  cpu::check_reduction(combination_of(specs.op).op, specs.input("X").type);
  std::ranges::fill(specs.all_outputs, specs.input("X"));
}

void derive_reduce(derivation& pass) {
  const combination how = combination_of(pass.forward());
  if (how.op != reduce_op::sum && how.op != reduce_op::average) {
    refuse("only 'sum' and 'average' have a gradient");
  }
  pass_gradient(pass, "X", how.op == reduce_op::sum ? 1 : 1 / static_cast<double>(how.divisor));
}

operator_definition define_reduce() {
  schema_builder schema{"reduce",
                        "Combines arrays element by element, in the fixed tree order. 16-bit floats are "
                        "combined as float32 and rounded once. Integers wrap; min and max pass NaN on."};
  schema.input("X", "Arrays of one type and shape.", {.list = true})
      .output("Out", "The combination.")
      .output("Copies", "Each gets it too, on the CPU in the same pass.", {.list = true, .optional = true})
      .attribute("op", Attribute::STRING,
                 "Average is for floats; and, or and xor are for integers. Sum and average have a gradient.",
                 {.default_value = "sum",
                  .allowed = {detail::reduce_op_names.begin(), detail::reduce_op_names.end()}})
      .attribute("divisor", Attribute::INT64, "What an average divides by. 0 means the number of inputs.",
                 {.default_value = 0, .at_least = 0});
  add_positions(schema);
  const auto kernel = [](auto reduce) {
    return [reduce](operands<array_view>& views, device_backend& device) {
      reduce(combination_of(views.op), views, device);
    };
  };
  return {.schema = schema,
          .infer = infer_reduce,
          .kernels = {{"CPU", kernel(reduce_on_cpu)}, {"GPU", kernel(reduce_on_gpu)}},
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
