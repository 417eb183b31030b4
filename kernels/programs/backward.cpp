// Reverse-mode differentiation of a list of operators.
//
// Each use of a variable that leads to the loss yields one share of that variable's gradient. A variable with
// one use has its gradient written directly; otherwise the shares are summed just before they are needed.

#include <troupe/kernels/backward.hpp>
#include <troupe/kernels/programs/trace_shapes.hpp>
#include <troupe/messages/text/fail.hpp>
#include <troupe/messages/text/spelling.hpp>

#include <algorithm>
#include <set>
#include <utility>

namespace troupe {
namespace {

class backward_pass final : public derivation {
public:
  backward_pass(const operator_registry& registry, variable_specs specs,
                const std::vector<std::string>& parameters)
      : registry_{registry}, specs_{std::move(specs)}, varies_{parameters.begin(), parameters.end()} {}

  /// Call for each operation in order.
  void trace(const operation& op) {
    trace_shapes(op, specs_);
    for (const std::string& name : op.descriptor().inputs()) {
      ++uses_[name];
    }
    if (reads_parameters(op)) {
      for (const std::string& name : op.descriptor().outputs()) {
        if (name != unused_name && is_float(spec_of(name).type)) {
          varies_.insert(name);
        }
      }
    }
  }

  void seed(const std::string& loss, const std::string& incoming) {
    if (!is_float(spec_of(loss).type) || !varies_.contains(loss)) {
      refuse("the loss '{}' does not depend on any parameter", loss);
    }
    ++uses_[loss];
    shares_[loss].push_back(incoming.empty() ? next_share(loss) : incoming);
    if (incoming.empty()) {
      add("fill_like", {{"X", loss}, {"Out", shares_[loss].back()}, {"value", 1}});
    } else if (const array_spec& spec = specs_.try_emplace(incoming, spec_of(loss)).first->second;
               spec != spec_of(loss)) {
      refuse("the incoming gradient '{}' is {}, but '{}' is {}", incoming, to_string(spec), loss,
             to_string(spec_of(loss)));
    }
  }

  /// Call for each operation in reverse order.
  void differentiate(const operation& op) {
    const auto& outputs = op.descriptor().outputs();
    if (std::ranges::none_of(outputs, [&](const auto& name) { return shares_.contains(name); })) {
      return;
    }
    if (!op.definition().gradient) {
      refuse("it has no gradient");
    }
    current_ = &op;
    targets_.clear();
    for (const std::string& name : op.descriptor().inputs()) {
      targets_.push_back(varies_.contains(name) ? next_share(name) : std::string{unused_name});
    }
    op.definition().gradient(*this);
    for (const std::string& name : outputs) {
      if (shares_.contains(name) && !complete_.contains(name)) {
        refuse("its output '{}' has no gradient", name);
      }
    }
    for (int position = 0; position < op.descriptor().inputs_size(); ++position) {
      const std::string& name = op.descriptor().inputs(position);
      if (const auto written = specs_.find(targets_[position]); written != specs_.end()) {
        if (written->second != spec_of(name)) {
          refuse("its gradient for '{}' is {}, not {}", name, to_string(written->second),
                 to_string(spec_of(name)));
        }
        shares_[name].push_back(written->first);
      }
    }
  }

  /// Sums the shares of a variable's gradient, and returns the name of the sum.
  std::string complete(const std::string& variable) {
    std::string name = gradient_name(variable);
    if (complete_.insert(variable).second) {
      const auto shares = shares_.find(variable);
      if (shares == shares_.end()) {
        add("fill_like", {{"X", variable}, {"Out", name}, {"value", 0}});
      } else if (shares->second.front() != name) {
        add("reduce", {{"X", shares->second}, {"Out", name}});
      }
    }
    return name;
  }

  std::vector<operator_descriptor> take() { return std::move(operators_); }

  [[nodiscard]] const operation& forward() const override { return *current_; }

  [[nodiscard]] const array_spec& spec_of(const std::string& variable) const override {
    return spec_in(specs_, variable);
  }

  std::string output_gradient(std::string_view slot, std::size_t index) override {
    return complete(current_->outputs(slot).at(index));
  }

  [[nodiscard]] std::vector<std::string> input_gradients(std::string_view slot) const override {
    const auto [first, count] = current_->input_range(slot);
    const auto names = std::span{targets_}.subspan(first, count);
    return {names.begin(), names.end()};
  }

  void add(std::string_view type, const std::vector<argument>& arguments) override {
    operator_descriptor descriptor = registry_.describe(type, arguments);
    const auto& outputs = descriptor.outputs();
    if (std::count(outputs.begin(), outputs.end(), unused_name) < outputs.size()) {
      trace_shapes(registry_.instantiate(descriptor), specs_);
      operators_.push_back(std::move(descriptor));
    }
  }

private:
  [[nodiscard]] bool reads_parameters(const operation& op) const {
    const auto& inputs = op.descriptor().inputs();
    return std::ranges::any_of(inputs, [&](const auto& name) { return varies_.contains(name); });
  }

  std::string next_share(const std::string& variable) {
    return uses_[variable] == 1 ? gradient_name(variable)
                                : fmt::format("{}@{}", gradient_name(variable), shares_named_++);
  }

  const operator_registry& registry_;
  variable_specs specs_;
  std::set<std::string> varies_;  // The parameters, and the variables computed from them.
  std::map<std::string, int> uses_;
  std::map<std::string, std::vector<std::string>> shares_;
  std::set<std::string> complete_;
  int shares_named_ = 0;
  const operation* current_ = nullptr;
  std::vector<std::string> targets_;  // For each input of the current operation.
  std::vector<operator_descriptor> operators_;
};

template <class Work>
void blame(const operator_descriptor& descriptor, std::size_t position, const Work& work) {
  try {
    work();
  } catch (const std::exception&) {
    throw operator_error{error::from().during("operator " + descriptor.type()), position};
  }
}

}  // namespace

const array_spec& spec_in(const variable_specs& specs, const std::string& name) {
  const auto found = specs.find(name);
  if (found == specs.end()) {
    std::vector<std::string> known;
    for (const auto& entry : specs) {
      if (entry.first.find('@') == std::string::npos) {
        known.push_back(entry.first);
      }
    }
    refuse("unknown variable '{}'{}", name, suggest(name, known));
  }
  return found->second;
}

void trace_shapes(const operation& op, variable_specs& specs) {
  std::vector<array_spec> outputs =
      op.infer([&](const std::string& name) -> const array_spec& { return spec_in(specs, name); });
  for (int position = 0; position < op.descriptor().outputs_size(); ++position) {
    const std::string& name = op.descriptor().outputs(position);
    if (name != unused_name && !specs.emplace(name, std::move(outputs[position])).second) {
      refuse("variable '{}' exists already, and may be written only once", name);
    }
  }
}

std::string gradient_name(std::string_view variable) {
  return fmt::format("{}@GRAD", variable);
}

std::vector<operator_descriptor> derive_backward(const operator_registry& registry,
                                                 std::vector<operator_descriptor>& forward,
                                                 variable_specs given, const std::string& loss,
                                                 const std::vector<std::string>& parameters,
                                                 const std::string& incoming) {
  backward_pass pass{registry, std::move(given), parameters};
  std::vector<operation> operations;
  for (std::size_t position = 0; position < forward.size(); ++position) {
    for (int output = 0; output < forward[position].outputs_size(); ++output) {
      if (forward[position].outputs(output) == detail::temporary_name) {
        forward[position].set_outputs(output, fmt::format("@KEPT@{}@{}", position, output));
      }
    }
    operations.push_back(registry.instantiate(forward[position]));
    blame(forward[position], position, [&] { pass.trace(operations.back()); });
  }
  pass.seed(loss, incoming);
  for (std::size_t position = operations.size(); position-- > 0;) {
    blame(forward[position], position, [&] { pass.differentiate(operations[position]); });
  }
  for (const std::string& parameter : parameters) {
    pass.complete(parameter);
  }
  return pass.take();
}

}  // namespace troupe
