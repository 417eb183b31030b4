#pragma once

#include <troupe/kernels/operation.hpp>
#include <troupe/messages/error.hpp>

#include <map>
#include <string>

namespace troupe {

using variable_specs = std::map<std::string, array_spec>;

/// Throws, suggesting the nearest name, if there is no such variable.
[[nodiscard]] const array_spec& spec_in(const variable_specs& specs, const std::string& name);

/// Infers the outputs of `op` and adds them to `specs`. Throws if it writes a variable that exists.
void trace_shapes(const operation& op, variable_specs& specs);

/// A failure of `derive_backward` that one operator of the forward pass is to blame for.
class operator_error : public error {
public:
  operator_error(const error& cause, std::size_t position) : error{cause}, position_{position} {}

  [[nodiscard]] std::size_t position() const noexcept { return position_; }

private:
  std::size_t position_;
};

}  // namespace troupe
