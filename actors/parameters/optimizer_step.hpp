#pragma once

// How a shard uses an optimizer operator. kernels/operators/optimizers.cpp describes the shape that it relies
// on.

#include <troupe/kernels/attribute.hpp>
#include <troupe/messages/training.pb.h>

#include <string>
#include <vector>

namespace troupe {

[[nodiscard]] inline bool is_optimizer(const operator_schema& schema) {
  return find_named(schema.inputs(), "Gradients") != nullptr;
}

/// The outputs that an optimizer updates in place. A shard keeps a variable for each, named after its slot.
[[nodiscard]] inline std::vector<std::string> optimizer_variables(const operator_schema& schema) {
  std::vector<std::string> names;
  for (const auto& slot : schema.outputs()) {
    if (slot.in_place()) {
      names.push_back(slot.name());
    }
  }
  return names;
}

struct optimizer_step {
  std::vector<std::string> gradients{"gradient"};
  std::vector<std::int64_t> positions{0};
  std::vector<std::string> copies;
  double rate = 0;
  double divisor = 1;
  std::int64_t number = 1;

  [[nodiscard]] operator_descriptor describe(const operator_schema& schema,
                                             std::vector<argument> settings) const {
    for (const std::string& name : optimizer_variables(schema)) {
      settings.push_back({name, name});
    }
    settings.insert(settings.end(), {{"Gradients", gradients},
                                     {"positions", positions},
                                     {"Copies", copies},
                                     {"rate", rate},
                                     {"divisor", divisor},
                                     {"step", number}});
    return make_descriptor(schema, settings);
  }
};

}  // namespace troupe
