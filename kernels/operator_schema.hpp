#pragma once

#include <troupe/kernels/operator_descriptor.hpp>

#include <optional>
#include <string>
#include <vector>

namespace troupe {

struct slot_options {
  bool list = false;       ///< Takes any number of variables.
  bool temporary = false;  ///< An output that is named automatically unless the caller names it.
  bool optional = false;   ///< An output that is not computed unless the caller names it.
  bool in_place = false;   ///< An output that must exist already, and is read as well as written.
};

/// Bounds and allowed values hold for each element of a list.
struct attribute_options {
  std::optional<argument_value> default_value;  ///< Without one, the attribute is required.
  std::optional<double> at_least;
  std::optional<double> at_most;
  std::optional<double> below;
  std::vector<std::string> allowed;
};

/// INT, FLOAT, STRING, INTS, FLOATS, STRINGS, BOOL, INT64, DOUBLE or INT64S.
using attribute_type = proto::Attribute::Type;

/// Writes a schema, one slot or attribute per call, in the order that descriptors will have.
class schema_builder {
public:
  schema_builder(std::string type, std::string comment);

  schema_builder& input(std::string name, std::string comment, slot_options options = {});
  schema_builder& output(std::string name, std::string comment, slot_options options = {});
  schema_builder& attribute(std::string name, attribute_type type, std::string comment,
                            const attribute_options& options = {});

  operator operator_schema() const { return schema_; }

private:
  operator_schema schema_;
};

namespace detail {

/// Throws if the schema is incomplete, uses a name twice, or has a default that breaks its own rule.
void check_schema(const operator_schema& schema);

}  // namespace detail

}  // namespace troupe
