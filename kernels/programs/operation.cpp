#include <troupe/kernels/operation.hpp>
#include <troupe/kernels/programs/attribute.hpp>
#include <troupe/messages/text/fail.hpp>
#include <troupe/messages/text/spelling.hpp>

#include <algorithm>
#include <numeric>
#include <utility>

namespace troupe {
namespace {

/// The running totals of names per slot, checked against the slots and the number of names.
std::vector<std::size_t> read_totals(const operator_descriptor& descriptor, std::string_view format_name,
                                     const slot_list& slots, int names) {
  std::vector<std::size_t> totals(slots.size() + 1);
  if (const proto::Attribute* format = find_named(descriptor.attributes(), format_name)) {
    totals.assign(format->ints().begin(), format->ints().end());
  } else {
    std::iota(totals.begin(), totals.end(), std::size_t{0});
  }
  if (std::cmp_not_equal(totals.size(), slots.size() + 1) || totals.front() != 0 ||
      std::cmp_not_equal(totals.back(), names) || !std::ranges::is_sorted(totals)) {
    refuse("{} names do not fit {} slots with {} [{}]", names, slots.size(), format_name,
           fmt::join(totals, ", "));
  }
  for (int i = 0; i < slots.size(); ++i) {
    const std::size_t count = totals[i + 1] - totals[i];
    if (slots[i].list() ? count == 0 && !slots[i].optional() : count != 1) {
      refuse("'{}' cannot take {} variables", slots[i].name(), count);
    }
  }
  return totals;
}

void check_attributes(const operator_schema& schema, const operator_descriptor& descriptor) {
  for (const proto::Attribute& attribute : descriptor.attributes()) {
    if (find_named(descriptor.attributes(), attribute.name()) != &attribute) {
      refuse("argument '{}' is repeated", attribute.name());
    }
    if (const attribute_rule* rule = find_named(schema.attributes(), attribute.name())) {
      check_attribute(*rule, attribute);
    } else if (std::ranges::count(layout_attributes, attribute.name()) == 0) {
      refuse("unknown argument '{}'{}", attribute.name(), suggest(attribute.name(), argument_names(schema)));
    }
  }
  for (const attribute_rule& rule : schema.attributes()) {
    if (!rule.has_default_value() && find_named(descriptor.attributes(), rule.name()) == nullptr) {
      refuse("argument '{}' is missing", rule.name());
    }
  }
}

operation::range range_of(const slot_list& slots, const std::vector<std::size_t>& totals,
                          std::string_view slot) {
  for (int i = 0; i < slots.size(); ++i) {
    if (slots[i].name() == slot) {
      return {totals[i], totals[i + 1] - totals[i]};
    }
  }
  refuse("there is no slot '{}' on that side", slot);
}

std::vector<std::string> names_in(const google::protobuf::RepeatedPtrField<std::string>& names,
                                  operation::range range) {
  const auto first = names.begin() + static_cast<std::ptrdiff_t>(range.first);
  return {first, first + static_cast<std::ptrdiff_t>(range.count)};
}

}  // namespace

operation::operation(std::shared_ptr<const operator_definition> definition, operator_descriptor descriptor)
    : definition_{std::move(definition)}, descriptor_{std::move(descriptor)} {
  const operator_schema& schema = definition_->schema;
  explain_failure([&] { return "operator " + type(); },
                  [&] {
                    input_totals_ = read_totals(descriptor_, input_format_name, schema.inputs(),
                                                descriptor_.inputs_size());
                    output_totals_ = read_totals(descriptor_, output_format_name, schema.outputs(),
                                                 descriptor_.outputs_size());
                    check_attributes(schema, descriptor_);
                    const auto& names = descriptor_.outputs();
                    for (auto name = names.begin(); name != names.end(); ++name) {
                      if (*name != unused_name && std::find(names.begin(), name, *name) != name) {
                        refuse("variable '{}' is given for two outputs", *name);
                      }
                    }
                  });
}

operation::range operation::input_range(std::string_view slot) const {
  return range_of(definition_->schema.inputs(), input_totals_, slot);
}

operation::range operation::output_range(std::string_view slot) const {
  return range_of(definition_->schema.outputs(), output_totals_, slot);
}

std::vector<std::string> operation::inputs(std::string_view slot) const {
  return names_in(descriptor_.inputs(), input_range(slot));
}

std::vector<std::string> operation::outputs(std::string_view slot) const {
  return names_in(descriptor_.outputs(), output_range(slot));
}

const operator_schema::Slot& operation::slot_of_output(std::size_t position) const {
  if (position >= output_totals_.back()) {
    refuse("operator {} has no output {}", type(), position);
  }
  const auto after = std::ranges::upper_bound(output_totals_, position);
  return definition_->schema.outputs(static_cast<int>(after - output_totals_.begin()) - 1);
}

std::vector<std::size_t> operation::temporaries() const {
  std::vector<std::size_t> positions;
  for (std::size_t position = 0; position < output_totals_.back(); ++position) {
    if (slot_of_output(position).temporary()) {
      positions.push_back(position);
    }
  }
  return positions;
}

argument_value operation::attribute_value(std::string_view name) const {
  const attribute_rule* rule = find_named(definition_->schema.attributes(), name);
  if (rule == nullptr) {
    refuse("operator {} has no attribute '{}'", type(), name);
  }
  const proto::Attribute* given = find_named(descriptor_.attributes(), name);
  return value_of(given != nullptr ? *given : rule->default_value());
}

void operation::wrong_attribute_type(std::string_view name) const {
  refuse("attribute '{}' of operator {} is {}, and was read as another type", name, type(),
         to_string(attribute_value(name)));
}

std::vector<array_spec> operation::infer(
    const std::function<const array_spec&(const std::string&)>& spec_of) const {
  operands<array_spec> specs{*this, {}, std::vector<array_spec>(output_totals_.back())};
  specs.all_inputs.reserve(input_totals_.back());
  for (const std::string& name : descriptor_.inputs()) {
    specs.all_inputs.push_back(spec_of(name));
  }
  for (int position = 0; position < descriptor_.outputs_size(); ++position) {
    if (slot_of_output(position).in_place()) {
      specs.all_outputs[position] = spec_of(descriptor_.outputs(position));
    }
  }
  definition_->infer(specs);
  return std::move(specs.all_outputs);
}

std::string to_string(const operation& op) {
  return fmt::format("Op({}), inputs:({}), outputs:({}).", op.type(),
                     fmt::join(op.descriptor().inputs(), ", "), fmt::join(op.descriptor().outputs(), ", "));
}

}  // namespace troupe
