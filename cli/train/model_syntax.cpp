// The schema of model files is made from the operators' schemas: each operator is a message with a field for
// each argument. So Protobuf's own parser checks names and types, and knows the line of each mistake.

#include <troupe/cli/train/model_syntax.hpp>
#include <troupe/kernels/programs/attribute.hpp>
#include <troupe/messages/text/fail.hpp>
#include <troupe/messages/text/spelling.hpp>

#include <google/protobuf/descriptor.pb.h>
#include <google/protobuf/dynamic_message.h>
#include <google/protobuf/io/tokenizer.h>
#include <google/protobuf/text_format.h>

#include <algorithm>

namespace troupe::cli {
namespace {

namespace pb = google::protobuf;
using field_type = pb::FieldDescriptorProto::Type;

// Lengths are an open enumeration, so that a shape can mix numbers and these two words.
constexpr int features_word = -0x7FFF'FF01;
constexpr int classes_word = -0x7FFF'FF02;

// Every field is repeated: then a field that is absent is told from one that is zero.
constexpr const char* fixed_schema = R"(
  name: "model" syntax: "proto3"
  enum_type { name: "Length" value { name: "ZERO" number: 0 }
              value { name: "FEATURES" number: -0x7FFFFF01 } value { name: "CLASSES" number: -0x7FFFFF02 } }
  message_type { name: "model_"
    field { name: "parameter" number: 1 label: LABEL_REPEATED type_name: "parameter_" }
    field { name: "operator" number: 2 label: LABEL_REPEATED type_name: "operator_" }
    field { name: "scores" number: 3 label: LABEL_REPEATED type: TYPE_STRING }
    field { name: "loss" number: 4 label: LABEL_REPEATED type: TYPE_STRING } }
  message_type { name: "parameter_"
    field { name: "name" number: 1 label: LABEL_REPEATED type: TYPE_STRING }
    field { name: "shape" number: 2 label: LABEL_REPEATED type_name: "Length" }
    field { name: "bound" number: 3 label: LABEL_REPEATED type: TYPE_DOUBLE }
    field { name: "mean" number: 4 label: LABEL_REPEATED type: TYPE_DOUBLE } })";

pb::FieldDescriptorProto& add_field(pb::DescriptorProto& message, const std::string& name, field_type type) {
  pb::FieldDescriptorProto& field = *message.add_field();
  field.set_name(name);
  field.set_number(message.field_size());
  field.set_label(pb::FieldDescriptorProto::LABEL_REPEATED);
  field.set_type(type);
  return field;
}

field_type field_type_of(attribute_type type) {
  using proto::Attribute;
  if (type == Attribute::STRING || type == Attribute::STRINGS) {
    return pb::FieldDescriptorProto::TYPE_STRING;
  }
  if (type == Attribute::FLOAT || type == Attribute::FLOATS || type == Attribute::DOUBLE) {
    return pb::FieldDescriptorProto::TYPE_DOUBLE;
  }
  return type == Attribute::BOOL ? pb::FieldDescriptorProto::TYPE_BOOL : pb::FieldDescriptorProto::TYPE_INT64;
}

/// A file of operators, in proto2, which lets two names differ only in case.
pb::FileDescriptorProto operators_schema(const operator_registry& operators) {
  pb::FileDescriptorProto file;
  file.set_name("operators");
  pb::DescriptorProto& choice = *file.add_message_type();
  choice.set_name("operator_");
  for (const operator_schema& schema : operators.schemas()) {
    add_field(choice, schema.type(), pb::FieldDescriptorProto::TYPE_MESSAGE)
        .set_type_name("." + schema.type());
    pb::DescriptorProto& arguments = *file.add_message_type();
    arguments.set_name(schema.type());
    for (const auto* side : {&schema.inputs(), &schema.outputs()}) {
      for (const auto& slot : *side) {
        add_field(arguments, slot.name(), pb::FieldDescriptorProto::TYPE_STRING);
      }
    }
    for (const auto& rule : schema.attributes()) {
      add_field(arguments, rule.name(), field_type_of(rule.type()));
    }
  }
  return file;
}

/// Keeps the parser's first complaint, reworded where it is about an unknown name.
class first_mistake final : public pb::io::ErrorCollector {
public:
  explicit first_mistake(const pb::DescriptorPool& pool) : pool_{pool} {}

  void AddError(int line, int /*column*/, const std::string& message) override {
    if (found.line == 0) {
      found = {reword(message), std::max(line, 0) + 1};
    }
  }

  on_line<std::string> found;

private:
  [[nodiscard]] std::string reword(const std::string& message) const {
    std::vector<std::string> quoted;
    for (std::size_t open = message.find('"'); open != std::string::npos && quoted.size() < 2;) {
      const std::size_t close = message.find('"', open + 1);
      quoted.push_back(message.substr(open + 1, close - open - 1));
      open = close == std::string::npos ? close : message.find('"', close + 1);
    }
    if (message.starts_with("Unknown enumeration value") && !quoted.empty()) {
      return fmt::format("'{}' is not a number, FEATURES or CLASSES", quoted[0]);
    }
    const bool unknown = message.find("has no field named") != std::string::npos && quoted.size() == 2;
    const pb::Descriptor* type = unknown ? pool_.FindMessageTypeByName(quoted[0]) : nullptr;
    if (type == nullptr) {
      return message;
    }
    std::vector<std::string> known;
    known.reserve(type->field_count());
    for (int i = 0; i < type->field_count(); ++i) {
      known.push_back(type->field(i)->name());
    }
    const std::string what = type->name() == "operator_" ? "unknown operator"
                             : type->name().ends_with('_')
                                 ? "unknown field"
                                 : fmt::format("operator {}: unknown argument", type->name());
    return fmt::format("{} '{}'{}", what, quoted[1], suggest(quoted[1], known));
  }

  const pb::DescriptorPool& pool_;
};

template <class T>
std::vector<T> values_of(const pb::Message& message, const std::string& name) {
  const auto values = message.GetReflection()->GetRepeatedFieldRef<T>(
      message, message.GetDescriptor()->FindFieldByName(name));
  std::vector<T> list;
  list.reserve(values.size());
  for (int i = 0; i < values.size(); ++i) {
    list.push_back(values.Get(i));
  }
  return list;
}

template <class T>
std::optional<T> single_value(const pb::Message& message, const std::string& name) {
  const std::vector<T> values = values_of<T>(message, name);
  if (values.size() > 1) {
    refuse("'{}' takes one value, and is given {}", name, values.size());
  }
  return values.empty() ? std::nullopt : std::optional<T>{values.front()};
}

parameter_entry read_parameter(const pb::Message& message, data_shape data) {
  parameter_entry entry{.name = single_value<std::string>(message, "name").value_or(""),
                        .bound = single_value<double>(message, "bound"),
                        .mean = single_value<double>(message, "mean").value_or(0)};
  for (const std::int32_t length : values_of<std::int32_t>(message, "shape")) {
    entry.shape.push_back(length == features_word  ? data.features
                          : length == classes_word ? data.classes
                                                   : length);
  }
  return entry;
}

template <class T>
argument_value read_argument(const pb::Message& message, const std::string& name, bool is_list) {
  const std::vector<T> values = values_of<T>(message, name);
  return is_list || values.size() > 1 ? argument_value(values) : argument_value(values.front());
}

operator_entry read_operator(const pb::Message& choice, const operator_registry& operators) {
  std::vector<const pb::FieldDescriptor*> fields;
  choice.GetReflection()->ListFields(choice, &fields);
  if (fields.size() != 1 || choice.GetReflection()->FieldSize(choice, fields[0]) != 1) {
    refuse("each operator {{ }} must hold exactly one operator");
  }
  const pb::Message& message = choice.GetReflection()->GetRepeatedMessage(choice, fields[0], 0);
  operator_entry entry{.type = fields[0]->name()};
  message.GetReflection()->ListFields(message, &fields);
  for (const pb::FieldDescriptor* field : fields) {
    const std::string& name = field->name();
    const attribute_rule* rule = find_named(operators.at(entry.type).schema.attributes(), name);
    const bool is_list = rule != nullptr && to_string(rule->type()).starts_with("list");
    switch (field->cpp_type()) {
        // clang-format off
      case pb::FieldDescriptor::CPPTYPE_STRING: entry.arguments.push_back({name, read_argument<std::string>(message, name, is_list)}); break;
      case pb::FieldDescriptor::CPPTYPE_DOUBLE: entry.arguments.push_back({name, read_argument<double>(message, name, is_list)}); break;
      case pb::FieldDescriptor::CPPTYPE_INT64: entry.arguments.push_back({name, read_argument<std::int64_t>(message, name, is_list)}); break;
      default: entry.arguments.push_back({name, single_value<bool>(message, name).value_or(false)});
        // clang-format on
    }
  }
  return entry;
}

}  // namespace

void refuse_line(const std::string& source, int line, const std::string& cause) {
  refuse("{}:{}: {}", source, line, cause);
}

model_text parse_model(std::string_view text, const std::string& source, const operator_registry& operators,
                       data_shape data) {
  pb::DescriptorPool pool;
  pool.BuildFile(operators_schema(operators));
  pb::FileDescriptorProto fixed;
  pb::TextFormat::ParseFromString(fixed_schema, &fixed);
  fixed.add_dependency("operators");
  pb::DynamicMessageFactory factory;
  const std::unique_ptr<pb::Message> root{
      factory.GetPrototype(pool.BuildFile(fixed)->message_type(0))->New()};

  first_mistake mistake{pool};
  pb::TextFormat::ParseInfoTree locations;
  pb::TextFormat::Parser parser;
  parser.RecordErrorsTo(&mistake);
  parser.WriteLocationsTo(&locations);
  if (!parser.ParseFromString(std::string{text}, root.get())) {
    refuse_line(source, mistake.found.line, mistake.found.value);
  }

  const int last_line = static_cast<int>(std::ranges::count(text, '\n')) + (text.ends_with('\n') ? 0 : 1);
  const auto located = [&](const pb::FieldDescriptor* field, int index, const auto& read) {
    int line = -1;
    for (; line < 0 && index >= 0; --index) {  // The entries of one list in brackets have one location.
      line = locations.GetLocation(field, index).line;
    }
    line = line < 0 ? last_line : line + 1;
    try {
      return on_line<decltype(read())>{read(), line};
    } catch (const error& failure) {
      refuse_line(source, line, failure.what());
    }
  };
  const auto each = [&](const char* name, auto& entries, const auto& read) {
    const pb::FieldDescriptor* field = root->GetDescriptor()->FindFieldByName(name);
    for (int i = 0; i < root->GetReflection()->FieldSize(*root, field); ++i) {
      entries.push_back(located(
          field, i, [&] { return read(root->GetReflection()->GetRepeatedMessage(*root, field, i)); }));
    }
  };
  const auto variable = [&](const char* name) {
    return located(root->GetDescriptor()->FindFieldByName(name), 0,
                   [&] { return single_value<std::string>(*root, name).value_or(""); });
  };

  model_text model{.scores = variable("scores"), .loss = variable("loss")};
  each("parameter", model.parameters,
       [&](const pb::Message& message) { return read_parameter(message, data); });
  each("operator", model.operators,
       [&](const pb::Message& message) { return read_operator(message, operators); });
  return model;
}

}  // namespace troupe::cli
