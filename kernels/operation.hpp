#pragma once

#include <troupe/kernels/operator_descriptor.hpp>
#include <troupe/messages/array_view.hpp>

#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace troupe {

class derivation;
class device_backend;
class operation;

/// One value for each input and each output of an operation, reached by the name of the slot.
template <class T>
struct operands {
  const operation& op;
  std::vector<T> all_inputs;
  std::vector<T> all_outputs;

  [[nodiscard]] std::span<const T> inputs(std::string_view slot) const;
  [[nodiscard]] const T& input(std::string_view slot) const { return inputs(slot).front(); }
  [[nodiscard]] std::span<T> outputs(std::string_view slot);
  [[nodiscard]] T& output(std::string_view slot) { return outputs(slot).front(); }
};

/// Checks the inputs' types and shapes and sets those of the outputs; those of outputs in place are given.
/// Throws to refuse.
using infer_function = std::function<void(operands<array_spec>&)>;

/// Computes the outputs. All views are contiguous and in the device's memory, and have the specs that were
/// inferred, except that an optional output that nobody wants is empty. No output is also an input.
using kernel_function = std::function<void(operands<array_view>&, device_backend&)>;

/// A kernel that gets the views of the inputs and then of the outputs.
using series_kernel = std::function<void(std::span<const array_view* const>, device_backend&)>;

/// For an operator that takes any arrays of one type and one shape, and is used many times in a run with the
/// same attributes. It works out what depends on those and on the type, and gives the kernel for all such
/// uses, or null if these attributes need other arrays.
using series_function = std::function<series_kernel(const operation&, element_type)>;

/// Adds the operators that turn the outputs' gradients into the inputs' (see backward.hpp).
using gradient_function = std::function<void(derivation&)>;

struct operator_definition {
  operator_schema schema;
  infer_function infer;
  std::map<std::string, kernel_function, std::less<>> kernels;         ///< By device type, such as "CPU".
  gradient_function gradient;                                          ///< May be empty.
  std::map<std::string, series_function, std::less<>> series_kernels;  ///< Optional, beside a type's kernel.
};

/// An instantiated operator: a descriptor that has been checked against its schema, with a unique name for
/// each temporary output. `operator_registry::instantiate` makes one.
class operation {
public:
  /// The flat positions of one slot's variables.
  struct range {
    std::size_t first;
    std::size_t count;
  };

  [[nodiscard]] const operator_definition& definition() const noexcept { return *definition_; }
  [[nodiscard]] const operator_descriptor& descriptor() const noexcept { return descriptor_; }
  [[nodiscard]] const std::string& type() const { return descriptor_.type(); }

  [[nodiscard]] range input_range(std::string_view slot) const;
  [[nodiscard]] range output_range(std::string_view slot) const;

  /// The names of the variables in a slot.
  [[nodiscard]] std::vector<std::string> inputs(std::string_view slot) const;
  [[nodiscard]] std::vector<std::string> outputs(std::string_view slot) const;

  /// The slot that holds the output at a flat position.
  [[nodiscard]] const operator_schema::Slot& slot_of_output(std::size_t position) const;

  /// The flat positions of the temporary outputs, counted from 0.
  [[nodiscard]] std::vector<std::size_t> temporaries() const;

  /// An attribute's value, or its default. `T` is one of the types of `argument_value::variant`: every
  /// integer is read as `std::int64_t`, and every float as `double`.
  template <class T>
  [[nodiscard]] T attribute(std::string_view name) const {
    argument_value found = attribute_value(name);
    if (T* value = std::get_if<T>(&found.value)) {
      return std::move(*value);
    }
    wrong_attribute_type(name);
  }

  /// The specs of the outputs, given a function that knows the spec of each existing variable.
  [[nodiscard]] std::vector<array_spec> infer(
      const std::function<const array_spec&(const std::string&)>& spec_of) const;

private:
  friend class operator_registry;
  operation(std::shared_ptr<const operator_definition> definition, operator_descriptor descriptor);

  [[nodiscard]] argument_value attribute_value(std::string_view name) const;
  [[noreturn]] void wrong_attribute_type(std::string_view name) const;

  std::shared_ptr<const operator_definition> definition_;
  operator_descriptor descriptor_;
  std::vector<std::size_t> input_totals_;
  std::vector<std::size_t> output_totals_;
};

/// Such as "Op(add_two), inputs:(a, b), outputs:(z)."
[[nodiscard]] std::string to_string(const operation& op);

template <class T>
std::span<const T> operands<T>::inputs(std::string_view slot) const {
  const auto [first, count] = op.input_range(slot);
  return std::span{all_inputs}.subspan(first, count);
}

template <class T>
std::span<T> operands<T>::outputs(std::string_view slot) {
  const auto [first, count] = op.output_range(slot);
  return std::span{all_outputs}.subspan(first, count);
}

}  // namespace troupe
