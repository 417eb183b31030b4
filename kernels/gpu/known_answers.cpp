#include <troupe/kernels/arithmetic/convert.hpp>
#include <troupe/kernels/cpu/cpu_backend.hpp>
#include <troupe/kernels/cpu/simd.hpp>
#include <troupe/kernels/gpu/backend.hpp>
#include <troupe/kernels/gpu/bodies/layers.hpp>
#include <troupe/kernels/gpu/known_answers.hpp>
#include <troupe/kernels/programs/workspace.hpp>
#include <troupe/messages/arrays/writable_bytes.hpp>
#include <troupe/messages/hashing/mix.hpp>
#include <troupe/messages/text/fail.hpp>

#include <cmath>
#include <limits>

namespace troupe::gpu {
namespace {

/// Whole packs of every type, and a rest.
constexpr std::int64_t trial_size = 83;

/// Numbers from -4 to 4 with full mantissas, which show a fused or an approximate operation.
std::vector<double> ordinary_values(std::uint64_t seed) {
  std::vector<double> values(trial_size);
  std::ranges::generate(values, [seed, next = std::uint64_t{0}]() mutable {
    return (static_cast<double>(mix(seed, next++) >> 11U) * 0x1p-50) - 4;
  });
  return values;
}

/// The same, after values that show flushing, wrong rounding and a lost sign or NaN.
array awkward_values(element_type type, std::uint64_t seed) {
  constexpr double infinity = std::numeric_limits<double>::infinity();
  constexpr std::array special{0.0,         -0.0,   1e-40,   -3e-45,  1e-310,   6e-8,      1 + 0x1p-8,
                               1 + 0x1p-11, 65520., -0x1p31, 0x1p127, infinity, -infinity, double{NAN}};
  std::vector<double> values = ordinary_values(seed);
  std::ranges::copy(special, values.begin());
  std::ranges::rotate_copy(special, special.begin() + (seed % special.size()),
                           values.begin() + special.size());
  array made = array::allocate({type, {trial_size}});
  cpu::cast(element_type::float64, reinterpret_cast<const std::byte*>(values.data()), type,
            made.writable().writable_data(), trial_size);
  return made;
}

/// With no tolerance, the bits must be the same, apart from a NaN's payload.
result<void> compare_answers(std::string_view kernel, const array& got, const array& wanted,
                             double tolerance = 0) {
  return visit(got.type(), [&]<class T>(T) -> result<void> {
    for (std::int64_t i = 0; i < got.size(); ++i) {
      const auto found = convert<double>(got.values<T>()[i]);
      const auto known = convert<double>(wanted.values<T>()[i]);
      const bool same = found == known && std::signbit(found) == std::signbit(known);
      const bool near = std::abs(found - known) < tolerance * (1 + std::abs(known));
      if (!same && !near && !(std::isnan(found) && std::isnan(known))) {
        return make_error(
            errc::system,
            "the card fails its known-answer check: the kernel '{}' gives {} for element {}, where "
            "the CPU gives {}; use the CPU or another card",
            kernel, found, i, known);
      }
    }
    return {};
  });
}

/// One operator. Its variables are those in `awkward_names`, which have awkward values, and "out".
struct trial {
  std::string type;
  element_type elements;
  std::vector<argument> arguments;
  std::string variant;
};

constexpr std::array awkward_names{"a", "b", "c", "Weights", "first", "second"};

void add_optimizer_trials(std::vector<trial>& trials, element_type elements) {
  const auto add = [&](const std::string& type, std::vector<argument> own, const std::string& variant = {}) {
    own.insert(own.end(), {{"Gradients", {"a", "b", "c"}},
                           {"Weights", "Weights"},
                           {"Copies", "out"},
                           {"rate", 0.3},
                           {"step", 3},
                           {"divisor", 3},
                           {"weight_decay", 0.1}});
    trials.push_back({type, elements, std::move(own), variant});
  };
  add("sgd", {});
  add("momentum", {{"Velocity", "first"}});
  add("momentum", {{"Velocity", "first"}, {"nesterov", true}}, " (nesterov)");
  add("adagrad", {{"SquareSum", "first"}});
  add("adadelta", {{"MeanSquare", "first"}, {"MeanSquareStep", "second"}});
  add("rmsprop", {{"MeanSquare", "first"}});
  add("adam", {{"Mean", "first"}, {"MeanSquare", "second"}});
  add("adamw", {{"Mean", "first"}, {"MeanSquare", "second"}});
}

std::vector<trial> all_trials() {
  using enum element_type;
  std::vector<trial> trials;
  const auto add = [&](const std::string& type, element_type elements, std::vector<argument> own,
                       const std::string& variant = {}) {
    own.push_back({"Out", "out"});
    trials.push_back({type, elements, std::move(own), variant});
  };
  const auto add_reduction = [&](element_type elements, const std::string& op) {
    add("reduce", elements, {{"X", {"a", "b", "c"}}, {"op", op}}, fmt::format(" ({})", op));
  };
  add("fill_like", float32, {{"X", "a"}, {"value", -2.75}});
  add("find_non_finite", float32, {{"X", "a"}});
  add("scale", float32, {{"X", "a"}, {"factor", 0.3}});
  for (const element_type other : {float16, bfloat16, float64, int32}) {
    add("cast", float32, {{"X", "a"}, {"to", to_string(other)}}, fmt::format(" to {}", to_string(other)));
    add("cast", other, {{"X", "a"}, {"to", "float32"}}, " to float32");
    add_reduction(other, is_float(other) ? "average" : "sum");
  }
  add("cast", float64, {{"X", "a"}, {"to", "float16"}}, " to float16");
  for (const char* op : {"sum", "average", "product", "min", "max"}) {
    add_reduction(float32, op);
  }
  for (const element_type elements : {float32, float64}) {
    add("square_sums", elements, {{"Gradients", {"a", "b"}}, {"block", 32}, {"divisor", 3}});
    add_optimizer_trials(trials, elements);
  }
  return trials;
}

/// The operator's outputs. On a GPU they are whole once the workspace has finished.
std::vector<array> start_trial(workspace& variables, const operator_descriptor& step, element_type elements) {
  for (std::size_t i = 0; i < awkward_names.size(); ++i) {
    variables.write(awkward_names.at(i), awkward_values(elements, i));
  }
  variables.run(step);
  std::vector<array> outputs;
  for (const std::string& name : step.outputs()) {
    outputs.push_back(variables.read(name));
  }
  return outputs;
}

result<void> check_operator(const trial& next, device_context& card, device_context& host) {
  const operator_descriptor step = host.operators.describe(next.type, next.arguments);
  const std::string kernel = fmt::format("{}{} on {}", next.type, next.variant, to_string(next.elements));
  workspace on_host{host};
  workspace on_card{card};
  const std::vector<array> wanted = start_trial(on_host, step, next.elements);
  const std::vector<array> got =
      explain_failure([&] { return fmt::format("checking the kernel '{}'", kernel); },
                      [&] {
                        std::vector<array> outputs = start_trial(on_card, step, next.elements);
                        on_card.finish()();
                        return outputs;
                      });
  for (std::size_t i = 0; i < got.size(); ++i) {
    if (result<void> same = compare_answers(kernel, got[i], wanted[i]); !same) {
      return same;
    }
  }
  return {};
}

/// The layers' operators are in another library, so their kernels run bare. `make(input, output)` gives the
/// launch. They may differ from the CPU in the last bits.
template <class Body, class Make>
result<void> check_layer(std::string_view kernel, backend& queue, const Make& make) {
  const std::vector<double> values = ordinary_values(0);
  const array input = std::vector<float>(values.begin(), values.end());
  const array wanted = array::zeros(input.spec());
  const array got = array::zeros(input.spec());
  const Body body{{make(input.values<float>().data(), wanted.writable().values<float>().data())}};
  for (std::int64_t i = 0; i < body.count(); ++i) {
    body.work(i);
  }
  explain_failure(
      [&] { return fmt::format("checking the kernel '{}'", kernel); },
      [&] {
        const std::shared_ptr<void> source = queue.allocate_copy(input.bytes());
        const std::shared_ptr<void> target = queue.allocate_copy(got.bytes());
        queue.run(make(static_cast<const float*>(source.get()), static_cast<float*>(target.get())));
        queue.copy_to_host(static_cast<std::byte*>(target.get()), writable_bytes(got.writable()));
      });
  return compare_answers(kernel, got, wanted, 1e-5);
}

std::array<result<void>, 3> check_layers(backend& queue) {
  return {check_layer<layer_activation_body>("activation", queue,
                                             [](const float* in, float* out) {
                                               return activation_launch{activation::tanh, in, nullptr, out,
                                                                        trial_size};
                                             }),
          check_layer<layer_matrix_body>("sum of columns", queue,
                                         [](const float* in, float* out) {
                                           return matrix_launch{
                                               matrix_launch::task::sum_columns, in, nullptr, out, 8, 10, 1};
                                         }),
          check_layer<layer_loss_body>("loss", queue, [](const float* in, float* out) {
            return loss_launch{{false, in, nullptr, in + 40, out, out + 40, 4, 10}, nullptr};
          })};
}

}  // namespace

result<void> check_age(const driver& card) {
  if (card.capability() < oldest_capability) {
    return make_error(errc::not_found, "'{}' is too old; Troupe's kernels need sm_{} or later",
                      card.description(), oldest_capability);
  }
  return {};
}

result<void> check_card(const std::shared_ptr<driver>& card) {
  if (result<void> fit = check_age(*card); !fit || card->is_trusted()) {
    return fit;
  }
  const operator_registry operators = operator_registry::built_in();
  device_context on_host{"CPU", make_cpu_backend(1), operators};
  device_context on_card{"GPU", std::make_unique<backend>(card), operators};
  for (const trial& next : all_trials()) {
    if (result<void> passed = check_operator(next, on_card, on_host); !passed) {
      return passed;
    }
  }
  for (const result<void>& passed : check_layers(backend::of(*on_card.backend))) {
    if (!passed) {
      return passed;
    }
  }
  return {};
}

}  // namespace troupe::gpu
