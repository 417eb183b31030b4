// From an optimizer's operands to one step of a device's arithmetic. The step's constants are worked out
// here, on the host, for every device alike.

#include <troupe/kernels/cpu/ieee_mode.hpp>
#include <troupe/kernels/cpu/simd.hpp>
#include <troupe/kernels/gpu/arithmetic.hpp>
#include <troupe/kernels/operators/built_in.hpp>
#include <troupe/kernels/operators/optimizer_kernels.hpp>
#include <troupe/messages/arrays/copy_bytes.hpp>

#include <absl/container/inlined_vector.h>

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

using gpu::view_list;

/// An optimizer's inputs and outputs, by slot.
struct update_operands {
  update_operands(view_list all, std::size_t inputs, update_rule rule)
      : gradients{all.first(inputs)},
        slots{all.subspan(inputs, 1 + state_count(rule))},
        copies{all.subspan(inputs + slots.size())} {}

  view_list gradients;
  view_list slots;  ///< The weights, and then their state.
  view_list copies;
};

template <class T>
class cpu_update {
public:
  cpu_update(update_rule rule, const operation& op)
      : rule_{variant_of(rule, op)},
        constants_{constants_of<T>(rule, op)},
        tree_{positions_of_inputs(op)},
        rows_{op.attribute<std::vector<std::int64_t>>("rows")} {}

  void operator()(view_list all, device_backend& device) const {
    const update_operands views{all, tree_.inputs(), rule_};
    absl::InlinedVector<const T*, 8> gradients;
    for (const array_view* view : views.gradients) {
      gradients.push_back(view->values<const T>().data());
    }
    absl::InlinedVector<T*, 8> copies;
    for (const array_view* view : views.copies) {
      if (view->size() > 0) {
        copies.push_back(view->values<T>().data());
      }
    }
    const auto slot = [&](int index, std::int64_t first) {
      return index <= state_count(rule_) ? views.slots[index]->values<T>().data() + first : nullptr;
    };
    const array_view& gradient = *views.gradients.front();
    cpu::weight_update<T> work{.rule = rule_,
                               .constants = constants_,
                               .tree = tree_,
                               .gradients = gradients,
                               .weights = slot(0, 0),
                               .state = {slot(1, 0), slot(2, 0)},
                               .copies = copies,
                               .streaming = std::cmp_greater_equal(gradient.size_bytes(), streaming_size)};
    if (rows_.empty()) {
      device.for_each_part(gradient.size(), cpu::part_size,
                           [&](std::int64_t first, std::int64_t count) { cpu::update(work, first, count); });
    }
    for (const std::int64_t row : rows_) {
      const std::int64_t width = gradient.shape()[1];
      work.weights = slot(0, row * width);
      work.state = {slot(1, row * width), slot(2, row * width)};
      cpu::update(work, 0, width);
      std::ranges::for_each(gradients, [width](const T*& next) { next += width; });
      std::ranges::for_each(copies, [width](T*& next) { next += width; });
    }
  }

private:
  update_rule rule_;
  update_constants<T> constants_;
  sum_tree tree_;
  std::vector<std::int64_t> rows_;
};

}  // namespace

series_kernel update_on_cpu(update_rule rule, const operation& op, element_type type) {
  return type == element_type::float64 ? series_kernel{cpu_update<double>{rule, op}}
                                       : cpu_update<float>{rule, op};
}

cpu::row_update update_of_rows(update_rule rule, const operation& op) {
  return {variant_of(rule, op), constants_of<float>(rule, op)};
}

series_kernel update_on_gpu(update_rule rule, const operation& op, element_type type) {
  const bool wide = type == element_type::float64;
  return
      [work = gpu::weight_update{.rule = variant_of(rule, op),
                                 .narrow = wide ? update_constants<float>{} : constants_of<float>(rule, op),
                                 .wide = wide ? constants_of<double>(rule, op) : update_constants<double>{}},
       positions = positions_of_inputs(op), rows = op.attribute<std::vector<std::int64_t>>("rows")](
          view_list all, device_backend& device) mutable {
        const update_operands views{all, positions.size(), work.rule};
        work.gradients = {views.gradients, positions};
        work.slots = views.slots;
        work.copies = views.copies;
        work.rows = rows;
        gpu::update(gpu::backend::of(device), work);
      };
}

}  // namespace troupe
