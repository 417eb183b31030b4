#pragma once

#include <troupe/kernels/device_backend.hpp>
#include <troupe/kernels/operator_registry.hpp>
#include <troupe/messages/array.hpp>

#include <cstdint>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

namespace troupe {

/// What the workspaces of one device share.
struct device_context {
  std::string type;
  std::unique_ptr<device_backend> backend;
  operator_registry operators;
  std::int64_t bytes_in_use = 0;
};

/// One client's named variables on a device, and the running of operators on them.
class workspace {
public:
  explicit workspace(device_context& device) : device_{device} {}

  /// Makes a variable of zeros, replacing any of that name.
  void allocate(const std::string& name, const array_spec& spec);

  /// Makes a variable with a copy of `value`, replacing any of that name.
  void write(const std::string& name, const array& value);

  /// A copy in host memory.
  [[nodiscard]] array read(const std::string& name);

  void release(const std::string& name);

  /// Until `unbind`, operators use `memory` itself under `name`. A device that cannot work on host memory
  /// takes a copy, and `unbind` copies it back if it was written.
  void bind(const std::string& name, const array& memory);

  /// Until `unbind`, `name` is a list of `count` elements of a variable.
  void bind_part(const std::string& name, const std::string& whole, std::int64_t first, std::int64_t count);

  /// Ends all bindings, and touches their memory for the last time.
  void unbind();

  /// Infers the outputs, makes those that do not exist with that spec, and runs the kernel.
  void run(operator_descriptor descriptor);

private:
  /// Memory of the device, counted in `bytes_in_use` while it lives.
  using block = std::shared_ptr<void>;

  struct variable {
    array_view view;
    block memory;  // Null if the view is of bound memory.
  };

  struct binding {
    array host;  // Empty for a part of a variable.
    variable value;
    bool written = false;
  };

  variable make_variable(array_spec spec);
  void upload(const array& value, variable& target) const;
  variable* lookup(const std::string& name);
  variable& at(const std::string& name);
  void execute(const operation& op, const std::vector<bool>& scratch);
  array_view output_for(const std::string& name, array_spec spec);

  device_context& device_;
  std::unordered_map<std::string, variable> variables_;
  std::unordered_map<std::string, binding> bindings_;  // They hide variables of the same name.
};

}  // namespace troupe
