#pragma once

#include <troupe/kernels/operation.hpp>
#include <troupe/kernels/operator_schema.hpp>

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace troupe {

/// The operators that a node knows. A value: a copy can be extended without changing the original.
class operator_registry {
public:
  /// Arithmetic, casts, reductions and optimizers. `add_layers` in layers.hpp adds the rest.
  [[nodiscard]] static operator_registry built_in();

  /// Throws if the schema is faulty, inference is missing, or the type is taken.
  void add(operator_definition definition);

  /// Gives a known operator a kernel for one more type of device.
  void add_kernel(std::string_view type, const std::string& device_type, kernel_function kernel);

  /// Throws, suggesting the nearest name, if there is no such operator.
  [[nodiscard]] const operator_definition& at(std::string_view type) const { return *find(type); }

  /// Every schema, ordered by type.
  [[nodiscard]] std::vector<operator_schema> schemas() const;

  [[nodiscard]] operator_descriptor describe(std::string_view type,
                                             const std::vector<argument>& arguments) const {
    return make_descriptor(at(type).schema, arguments);
  }

  /// Checks `descriptor`, which may come from anywhere, and names its temporary outputs.
  [[nodiscard]] operation instantiate(operator_descriptor descriptor) const;

private:
  [[nodiscard]] const std::shared_ptr<const operator_definition>& find(std::string_view type) const;

  std::map<std::string, std::shared_ptr<const operator_definition>, std::less<>> definitions_;
  std::shared_ptr<std::atomic<std::uint64_t>> temporaries_ = std::make_shared<std::atomic<std::uint64_t>>();
};

}  // namespace troupe
