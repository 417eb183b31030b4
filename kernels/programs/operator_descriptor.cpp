#include <troupe/kernels/operator_descriptor.hpp>
#include <troupe/kernels/programs/attribute.hpp>
#include <troupe/messages/text/fail.hpp>
#include <troupe/messages/text/spelling.hpp>

#include <algorithm>

namespace troupe {
namespace {

const argument_value* find_argument(const std::vector<argument>& arguments, std::string_view name) {
  const auto found = std::ranges::find(arguments, name, &argument::name);
  return found == arguments.end() ? nullptr : &found->value;
}

void check_names(const operator_schema& schema, const std::vector<argument>& arguments) {
  for (const auto& [name, value] : arguments) {
    if (find_named(schema.inputs(), name) == nullptr && find_named(schema.outputs(), name) == nullptr &&
        find_named(schema.attributes(), name) == nullptr) {
      refuse("unknown argument '{}'{}", name, suggest(name, argument_names(schema)));
    }
    if (find_argument(arguments, name) != &value) {
      refuse("argument '{}' is repeated", name);
    }
  }
}

std::vector<std::string> variables_for(const operator_schema::Slot& slot, const argument_value* given) {
  if (given == nullptr) {
    if (slot.temporary()) {
      return {std::string{detail::temporary_name}};
    }
    if (!slot.optional()) {
      refuse("argument '{}' is missing", slot.name());
    }
    return {slot.list() ? 0U : 1U, std::string{unused_name}};
  }
  if (const auto* name = std::get_if<std::string>(&given->value)) {
    return {*name};
  }
  const auto* names = std::get_if<std::vector<std::string>>(&given->value);
  if (names == nullptr) {
    refuse("'{}' is {}, but takes the name of a variable", slot.name(), to_string(*given));
  }
  if (!slot.list() && names->size() != 1) {
    refuse("'{}' takes one variable, not the list {}", slot.name(), to_string(*given));
  }
  return *names;
}

/// How the flat names of one side divide among its slots.
struct side_layout {
  std::vector<int> totals;       // Empty if no slot takes a list.
  std::vector<int> temporaries;  // Counted from 1.
};

side_layout fill_side(const slot_list& slots, const std::vector<argument>& arguments,
                      google::protobuf::RepeatedPtrField<std::string>& flat) {
  side_layout layout{.totals = {0}};
  for (const auto& slot : slots) {
    std::vector<std::string> names = variables_for(slot, find_argument(arguments, slot.name()));
    if ((names.empty() && !slot.optional()) || std::ranges::any_of(names, &std::string::empty)) {
      refuse("'{}' is empty", slot.name());
    }
    for (std::string& name : names) {
      flat.Add(std::move(name));
      if (slot.temporary()) {
        layout.temporaries.push_back(flat.size());
      }
    }
    layout.totals.push_back(flat.size());
  }
  if (std::ranges::none_of(slots, [](const auto& slot) { return slot.list(); })) {
    layout.totals.clear();
  }
  return layout;
}

operator_descriptor describe(const operator_schema& schema, const std::vector<argument>& arguments) {
  check_names(schema, arguments);
  operator_descriptor descriptor;
  descriptor.set_type(schema.type());
  const side_layout inputs = fill_side(schema.inputs(), arguments, *descriptor.mutable_inputs());
  const side_layout outputs = fill_side(schema.outputs(), arguments, *descriptor.mutable_outputs());

  const auto add_layout = [&](std::string_view name, const std::vector<int>& values) {
    if (!values.empty()) {
      *descriptor.add_attributes() = make_attribute(name, proto::Attribute::INTS, values);
    }
  };
  add_layout(input_format_name, inputs.totals);
  add_layout(output_format_name, outputs.totals);
  add_layout(temporary_index_name, outputs.temporaries);

  for (const attribute_rule& rule : schema.attributes()) {
    if (const argument_value* given = find_argument(arguments, rule.name())) {
      check_attribute(rule, *descriptor.add_attributes() = make_attribute(rule.name(), rule.type(), *given));
    } else if (!rule.has_default_value()) {
      refuse("argument '{}' is missing", rule.name());
    }
  }
  return descriptor;
}

}  // namespace

operator_descriptor make_descriptor(const operator_schema& schema, const std::vector<argument>& arguments) {
  return explain_failure([&] { return "operator " + schema.type(); },
                         [&] { return describe(schema, arguments); });
}

bool proto::operator==(const OperatorDescriptor& left, const OperatorDescriptor& right) {
  return left.SerializePartialAsString() == right.SerializePartialAsString();
}

}  // namespace troupe
