// From an optimizer's operands to one step of a device's arithmetic. The step's constants are worked out
// here, on the host, for every device alike.

#include <troupe/kernels/cpu/ieee_mode.hpp>
#include <troupe/kernels/cpu/simd.hpp>
#include <troupe/kernels/gpu/arithmetic.hpp>
#include <troupe/kernels/operators/built_in.hpp>
#include <troupe/kernels/operators/optimizer_kernels.hpp>
#include <troupe/messages/copy_bytes.hpp>

#include <cmath>

namespace troupe {
namespace {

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

update_rule variant_of(update_rule rule, const operation& op) {
  return rule == update_rule::momentum && op.attribute<bool>("nesterov") ? update_rule::nesterov : rule;
}

template <class T>
void update_on_cpu_as(update_rule rule, operands<array_view>& views, device_backend& device) {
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
  const auto slot = [&](int index, std::int64_t first) {
    return index <= state_count(rule) ? views.all_outputs[index].values<T>().data() + first : nullptr;
  };
  const sum_tree tree{positions_of_gradients(views)};
  const array_view& gradient = views.all_inputs.front();
  cpu::weight_update<T> work{.rule = variant_of(rule, views.op),
                             .constants = constants_of<T>(rule, views.op),
                             .tree = tree,
                             .gradients = gradients,
                             .weights = slot(0, 0),
                             .state = {slot(1, 0), slot(2, 0)},
                             .copies = copies,
                             .streaming = std::cmp_greater_equal(gradient.size_bytes(), streaming_size)};
  const auto rows = views.op.attribute<std::vector<std::int64_t>>("rows");
  if (rows.empty()) {
    device.for_each_part(gradient.size(), cpu::part_size,
                         [&](std::int64_t first, std::int64_t count) { cpu::update(work, first, count); });
  }
  for (const std::int64_t row : rows) {
    const std::int64_t width = gradient.shape()[1];
    work.weights = slot(0, row * width);
    work.state = {slot(1, row * width), slot(2, row * width)};
    cpu::update(work, 0, width);
    std::ranges::for_each(gradients, [width](const T*& next) { next += width; });
    std::ranges::for_each(copies, [width](T*& next) { next += width; });
  }
}

}  // namespace

void update_on_cpu(update_rule rule, operands<array_view>& views, device_backend& device) {
  const bool wide = views.all_outputs.front().type() == element_type::float64;
  (wide ? update_on_cpu_as<double> : update_on_cpu_as<float>)(rule, views, device);
}

void update_on_gpu(update_rule rule, operands<array_view>& views, device_backend& device) {
  const std::vector positions = positions_of_gradients(views);
  const auto rows = views.op.attribute<std::vector<std::int64_t>>("rows");
  const bool wide = views.all_outputs.front().type() == element_type::float64;
  gpu::update(gpu::backend::of(device),
              {.rule = variant_of(rule, views.op),
               .narrow = wide ? update_constants<float>{} : constants_of<float>(rule, views.op),
               .wide = wide ? constants_of<double>(rule, views.op) : update_constants<double>{},
               .gradients = {views.all_inputs, positions},
               .slots = std::span{views.all_outputs}.first(1 + state_count(rule)),
               .copies = views.outputs("Copies"),
               .rows = rows});
}

}  // namespace troupe
