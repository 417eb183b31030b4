// The device's part of a gradient's norm. It leaves one number for each block, so that the blocks can be
// added exactly, wherever they were computed.

#include <troupe/kernels/cpu/ieee_mode.hpp>
#include <troupe/kernels/cpu/simd.hpp>
#include <troupe/kernels/device_backend.hpp>
#include <troupe/kernels/gpu/arithmetic.hpp>
#include <troupe/kernels/operators/built_in.hpp>

#include <algorithm>

namespace troupe {
namespace {

/// Element i goes to running sum i % 16, and those are then folded in halves.
template <class T>
double sum_of_squares(std::span<const T> values) {
  constexpr std::size_t lanes = 16;
  std::array<double, lanes> sums{};
  std::size_t i = 0;
  for (; i + lanes <= values.size(); i += lanes) {
    for (std::size_t lane = 0; lane < lanes; ++lane) {
      sums[lane] += double{values[i + lane]} * values[i + lane];
    }
  }
  for (; i < values.size(); ++i) {
    sums[i % lanes] += double{values[i]} * values[i];
  }
  for (std::size_t half = lanes / 2; half > 0; half /= 2) {
    for (std::size_t lane = 0; lane < half; ++lane) {
      sums[lane] += sums[lane + half];
    }
  }
  return sums[0];
}

template <class T>
void run_square_sums_of(operands<array_view>& views, device_backend& device) {
  const auto block = views.op.attribute<std::int64_t>("block");
  const std::int64_t offset = views.op.attribute<std::int64_t>("offset") % block;
  const auto divisor = views.op.attribute<double>("divisor");
  const sum_tree tree{positions_of_inputs(views.op)};
  const std::int64_t size = views.input("Gradients").size();
  const std::span sums = views.output("Out").values<double>();
  const std::int64_t blocks_in_part = std::max<std::int64_t>(cpu::part_size / block, 1);
  device.for_each_part(std::ssize(sums), blocks_in_part, [&](std::int64_t first, std::int64_t count) {
    const cpu::ieee_mode mode;
    std::vector<T> summed(std::min(block, size));
    std::vector<const std::byte*> inputs(tree.inputs());
    const cpu::reduction work{reduce_op::sum, element_type_of<T>, tree, inputs,
                              reinterpret_cast<std::byte*>(summed.data())};
    for (std::int64_t index = first; index < first + count; ++index) {
      const std::int64_t start = std::max<std::int64_t>((index * block) - offset, 0);
      const std::int64_t length = std::min(((index + 1) * block) - offset, size) - start;
      std::ranges::transform(views.all_inputs, inputs.begin(),
                             [start](const array_view& input) { return input.data() + (start * sizeof(T)); });
      cpu::reduce(work, 0, length);
      sums[index] = sum_of_squares<T>(std::span{summed}.first(length)) / divisor / divisor;
    }
  });
}

void run_square_sums(operands<array_view>& views, device_backend& device) {
  const bool wide = views.input("Gradients").type() == element_type::float64;
  (wide ? run_square_sums_of<double> : run_square_sums_of<float>)(views, device);
}

void run_square_sums_on_gpu(operands<array_view>& views, device_backend& device) {
  const auto block = views.op.attribute<std::int64_t>("block");
  gpu::square_sums(gpu::backend::of(device), {pointers_to(views.all_inputs), positions_of_inputs(views.op)},
                   block, views.op.attribute<std::int64_t>("offset") % block,
                   views.op.attribute<double>("divisor"), views.output("Out"));
}

void infer_square_sums(operands<array_spec>& specs) {
  const array_spec& first = specs.input("Gradients");
  check_gradients(specs, "Gradients", first);
  const auto block = specs.op.attribute<std::int64_t>("block");
  const std::int64_t last = (specs.op.attribute<std::int64_t>("offset") % block) + first.size() - 1;
  specs.output("Out") = {element_type::float64, {first.size() == 0 ? 0 : (last / block) + 1}};
}

}  // namespace

void add_square_sums(operator_registry& registry) {
  schema_builder schema{
      "square_sums",
      "The sum of the squares in each block of a gradient, computed in float64. Shards make "
      "the global norm of these."};
  add_gradients(schema);
  schema.output("Out", "float64, one for each block.")
      .attribute("block", proto::Attribute::INT64, "The elements in a block.",
                 {.default_value = 1024, .at_least = 1, .at_most = 0x1p40})
      .attribute("offset", proto::Attribute::INT64,
                 "Where the gradient starts in a longer list, over which the blocks are counted.",
                 {.default_value = 0, .at_least = 0});
  registry.add({.schema = schema,
                .infer = infer_square_sums,
                .kernels = {{"CPU", run_square_sums}, {"GPU", run_square_sums_on_gpu}}});
}

}  // namespace troupe
