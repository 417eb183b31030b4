#include <troupe/kernels/operator_registry.hpp>
#include <troupe/kernels/operators/built_in.hpp>
#include <troupe/messages/text/fail.hpp>
#include <troupe/messages/text/spelling.hpp>

#include <utility>

namespace troupe {

operator_registry operator_registry::built_in() {
  operator_registry registry;
  add_arithmetic(registry);
  add_optimizers(registry);
  add_square_sums(registry);
  add_find_non_finite(registry);
  return registry;
}

void operator_registry::add(operator_definition definition) {
  detail::check_schema(definition.schema);
  std::string type = definition.schema.type();
  if (!definition.infer) {
    refuse("operator {} has no function that infers its outputs", type);
  }
  if (definitions_.contains(type)) {
    refuse("operator {} is registered already", type);
  }
  definitions_.emplace(std::move(type), std::make_shared<const operator_definition>(std::move(definition)));
}

void operator_registry::add_kernel(std::string_view type, const std::string& device_type,
                                   kernel_function kernel) {
  auto extended = std::make_shared<operator_definition>(at(type));
  if (!extended->kernels.emplace(device_type, std::move(kernel)).second) {
    refuse("operator {} has a kernel for {} already", type, device_type);
  }
  definitions_.find(type)->second = std::move(extended);
}

std::vector<operator_schema> operator_registry::schemas() const {
  std::vector<operator_schema> all;
  all.reserve(definitions_.size());
  for (const auto& [type, definition] : definitions_) {
    all.push_back(definition->schema);
  }
  return all;
}

operation operator_registry::instantiate(operator_descriptor descriptor) const {
  const auto& definition = find(descriptor.type());
  for (std::string& name : *descriptor.mutable_outputs()) {
    if (name == detail::temporary_name) {
      name += fmt::format("{}@{}", descriptor.type(), temporaries_->fetch_add(1));
    }
  }
  return {definition, std::move(descriptor)};
}

const std::shared_ptr<const operator_definition>& operator_registry::find(std::string_view type) const {
  const auto found = definitions_.find(type);
  if (found == definitions_.end()) {
    std::vector<std::string> known;
    known.reserve(definitions_.size());
    for (const auto& entry : definitions_) {
      known.push_back(entry.first);
    }
    fail(errc::not_found, "unknown operator '{}'{}", type, suggest(type, known));
  }
  return found->second;
}

}  // namespace troupe
