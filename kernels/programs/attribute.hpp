#pragma once

// Attributes as the schema's rules see them.

#include <troupe/kernels/operator_descriptor.hpp>

#include <array>
#include <string>
#include <string_view>
#include <vector>

namespace troupe {

using attribute_rule = operator_schema::AttributeRule;
using slot_list = google::protobuf::RepeatedPtrField<operator_schema::Slot>;

inline constexpr std::string_view input_format_name = "input_format";
inline constexpr std::string_view output_format_name = "output_format";
inline constexpr std::string_view temporary_index_name = "temporary_index";

/// The attributes that describe a descriptor's own layout. No schema may use these names.
inline constexpr std::array layout_attributes{input_format_name, output_format_name, temporary_index_name};

/// Such as "float" or "list of strings".
[[nodiscard]] std::string_view to_string(proto::Attribute::Type type);

/// The value as a model file spells it.
[[nodiscard]] std::string to_string(const argument_value& value);

[[nodiscard]] argument_value value_of(const proto::Attribute& attribute);

/// Whether they have the same name, type and bits.
[[nodiscard]] bool is_same(const proto::Attribute& left, const proto::Attribute& right);

/// Converts `value` to `type`. Integers convert to floats; any other difference of type is an error.
[[nodiscard]] proto::Attribute make_attribute(std::string_view name, proto::Attribute::Type type,
                                              const argument_value& value);

/// Throws unless `attribute` has the rule's type, and keeps to its bounds and allowed values.
void check_attribute(const attribute_rule& rule, const proto::Attribute& attribute);

/// The names of a schema's inputs, outputs and attributes, in that order.
[[nodiscard]] std::vector<std::string> argument_names(const operator_schema& schema);

/// The element of `list` whose `name()` is `name`, or null.
template <class List>
[[nodiscard]] const typename List::value_type* find_named(const List& list, std::string_view name) {
  for (const auto& entry : list) {
    if (entry.name() == name) {
      return &entry;
    }
  }
  return nullptr;
}

}  // namespace troupe
