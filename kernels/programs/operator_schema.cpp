#include <troupe/kernels/operator_schema.hpp>
#include <troupe/kernels/programs/attribute.hpp>
#include <troupe/messages/text/fail.hpp>

#include <algorithm>
#include <cctype>
#include <utility>

namespace troupe {
namespace {

void fill_slot(operator_schema::Slot& slot, std::string name, std::string comment, slot_options options) {
  slot.set_name(std::move(name));
  slot.set_comment(std::move(comment));
  slot.set_list(options.list);
  slot.set_temporary(options.temporary);
  slot.set_optional(options.optional);
  slot.set_in_place(options.in_place);
}

// Types and arguments become field names in model files and keywords in other languages.
void check_identifier(const std::string& name) {
  const auto allowed = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_'; };
  if (name.empty() || std::isalpha(static_cast<unsigned char>(name[0])) == 0 ||
      !std::ranges::all_of(name, allowed)) {
    refuse("'{}' is not a name of letters, digits and underscores that starts with a letter", name);
  }
}

void check_parts(const operator_schema& schema) {
  if (!schema.IsInitialized()) {
    refuse("it is incomplete: {} is missing", schema.InitializationErrorString());
  }
  check_identifier(schema.type());
  const std::vector<std::string> names = argument_names(schema);
  for (const std::string& name : names) {
    check_identifier(name);
    if (std::ranges::count(names, name) + std::ranges::count(layout_attributes, name) > 1) {
      refuse("the name '{}' is taken", name);
    }
  }
  for (const auto& slot : schema.inputs()) {
    if (slot.temporary() || slot.optional() || slot.in_place()) {
      refuse("'{}' is an input, and only outputs can be temporary, optional or in place", slot.name());
    }
  }
  for (const attribute_rule& rule : schema.attributes()) {
    if (rule.has_default_value()) {
      check_attribute(rule, rule.default_value());
    }
  }
}

}  // namespace

schema_builder::schema_builder(std::string type, std::string comment) {
  schema_.set_type(std::move(type));
  schema_.set_comment(std::move(comment));
}

schema_builder& schema_builder::input(std::string name, std::string comment, slot_options options) {
  fill_slot(*schema_.add_inputs(), std::move(name), std::move(comment), options);
  return *this;
}

schema_builder& schema_builder::output(std::string name, std::string comment, slot_options options) {
  fill_slot(*schema_.add_outputs(), std::move(name), std::move(comment), options);
  return *this;
}

schema_builder& schema_builder::attribute(std::string name, attribute_type type, std::string comment,
                                          const attribute_options& options) {
  attribute_rule& rule = *schema_.add_attributes();
  rule.set_name(std::move(name));
  rule.set_type(type);
  rule.set_comment(std::move(comment));
  if (options.default_value) {
    *rule.mutable_default_value() = make_attribute(rule.name(), type, *options.default_value);
  }
  if (options.at_least) {
    rule.set_at_least(*options.at_least);
  }
  if (options.at_most) {
    rule.set_at_most(*options.at_most);
  }
  if (options.below) {
    rule.set_below(*options.below);
  }
  rule.mutable_allowed()->Add(options.allowed.begin(), options.allowed.end());
  return *this;
}

void detail::check_schema(const operator_schema& schema) {
  explain_failure([&] { return fmt::format("the schema of operator '{}'", schema.type()); },
                  [&] { check_parts(schema); });
}

}  // namespace troupe
