#include <troupe/kernels/programs/attribute.hpp>
#include <troupe/messages/text/fail.hpp>
#include <troupe/messages/text/spelling.hpp>

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <utility>

namespace troupe {
namespace {

using proto::Attribute;

/// Converts arguments to one attribute's type.
class converter {
public:
  converter(std::string_view name, Attribute::Type type, const argument_value& given)
      : name_{name}, type_{type}, given_{given} {}

  template <class T>
  [[nodiscard]] T single() const {
    return std::visit([this](const auto& value) { return this->narrow<T>(value); }, given_.value);
  }

  template <class Field>
  void list(Field& field) const {
    std::visit(
        [&]<class Given>(const Given& values) {
          if constexpr (std::ranges::range<Given> && !std::same_as<Given, std::string>) {
            for (const auto& value : values) {
              *field.Add() = narrow<typename Field::value_type>(value);
            }
          } else {
            wrong_type();
          }
        },
        given_.value);
  }

private:
  template <class T, class Given>
  [[nodiscard]] T narrow(const Given& value) const {
    constexpr bool integer = std::same_as<Given, std::int64_t>;
    if constexpr (std::same_as<T, Given>) {
      return value;
    } else if constexpr (std::same_as<T, std::int32_t> && integer) {
      check_range(std::in_range<T>(value));
      return static_cast<T>(value);
    } else if constexpr (std::floating_point<T> && (integer || std::same_as<Given, double>)) {
      const auto wide = static_cast<double>(value);
      check_range(!std::isfinite(wide) || std::abs(wide) <= std::numeric_limits<T>::max());
      return static_cast<T>(wide);
    } else {
      wrong_type();
    }
  }

  void check_range(bool fits) const {
    if (!fits) {
      refuse("'{}' is {}, which does not fit its type, {}", name_, to_string(given_), to_string(type_));
    }
  }

  [[noreturn]] void wrong_type() const {
    refuse("'{}' is {}, but its type is {}", name_, to_string(given_), to_string(type_));
  }

  std::string_view name_;
  Attribute::Type type_;
  const argument_value& given_;
};

// The comparisons are negated so that NaN is outside every bound.
void check_value(const attribute_rule& rule, double value) {
  if (rule.has_at_least() && !(value >= rule.at_least())) {
    refuse("'{}' must be at least {}, not {}", rule.name(), rule.at_least(), value);
  }
  if (rule.has_at_most() && !(value <= rule.at_most())) {
    refuse("'{}' must be at most {}, not {}", rule.name(), rule.at_most(), value);
  }
  if (rule.has_below() && !(value < rule.below())) {
    refuse("'{}' must be below {}, not {}", rule.name(), rule.below(), value);
  }
}

void check_value(const attribute_rule& rule, std::integral auto value) {
  check_value(rule, static_cast<double>(value));
}

void check_value(const attribute_rule& rule, const std::string& value) {
  const auto& allowed = rule.allowed();
  if (!allowed.empty() && std::ranges::find(allowed, value) == allowed.end()) {
    refuse("'{}' cannot be '{}'{}", rule.name(), value, suggest(value, {allowed.begin(), allowed.end()}));
  }
}

template <class T>
void check_value(const attribute_rule& rule, const std::vector<T>& values) {
  for (const T& value : values) {
    check_value(rule, value);
  }
}

template <class T>
std::string spell(const T& value) {
  if constexpr (std::same_as<T, std::string>) {
    return fmt::format("\"{}\"", value);
  } else if constexpr (std::ranges::range<T>) {
    std::vector<std::string> parts;
    std::ranges::transform(value, std::back_inserter(parts), spell<typename T::value_type>);
    return fmt::format("[{}]", fmt::join(parts, ", "));
  } else {
    return fmt::to_string(value);
  }
}

template <class Field>
argument_value list_of(const Field& field) {
  return std::vector<typename Field::value_type>(field.begin(), field.end());
}

}  // namespace

std::string_view to_string(Attribute::Type type) {
  constexpr std::array<std::string_view, Attribute::Type_ARRAYSIZE> names{
      "int",  "float", "string", "list of ints",  "list of floats", "list of strings",
      "bool", "int64", "double", "list of int64s"};
  return names.at(type);
}

std::string to_string(const argument_value& value) {
  return std::visit([](const auto& held) { return spell(held); }, value.value);
}

bool is_same(const Attribute& left, const Attribute& right) {
  if (left.type() != right.type() || left.name() != right.name()) {
    return false;
  }
  const auto bits = [](double value) { return std::bit_cast<std::uint64_t>(value); };
  switch (left.type()) {
      // clang-format off
    case Attribute::INT: return left.int_value() == right.int_value();
    case Attribute::FLOAT: return bits(left.float_value()) == bits(right.float_value());
    case Attribute::STRING: return left.string_value() == right.string_value();
    case Attribute::INTS: return std::ranges::equal(left.ints(), right.ints());
    case Attribute::FLOATS: return std::ranges::equal(left.floats(), right.floats(), {}, bits, bits);
    case Attribute::STRINGS: return std::ranges::equal(left.strings(), right.strings());
    case Attribute::BOOL: return left.bool_value() == right.bool_value();
    case Attribute::INT64: return left.int64_value() == right.int64_value();
    case Attribute::DOUBLE: return bits(left.double_value()) == bits(right.double_value());
    case Attribute::INT64S: break;
      // clang-format on
  }
  return std::ranges::equal(left.int64s(), right.int64s());
}

argument_value value_of(const Attribute& attribute) {
  switch (attribute.type()) {
      // clang-format off
    case Attribute::INT: return attribute.int_value();
    case Attribute::FLOAT: return attribute.float_value();
    case Attribute::STRING: return attribute.string_value();
    case Attribute::INTS: return list_of(attribute.ints());
    case Attribute::FLOATS: return list_of(attribute.floats());
    case Attribute::STRINGS: return list_of(attribute.strings());
    case Attribute::BOOL: return attribute.bool_value();
    case Attribute::INT64: return attribute.int64_value();
    case Attribute::DOUBLE: return attribute.double_value();
    case Attribute::INT64S: break;
      // clang-format on
  }
  return list_of(attribute.int64s());
}

Attribute make_attribute(std::string_view name, Attribute::Type type, const argument_value& value) {
  const converter given{name, type, value};
  Attribute made;
  made.set_name(std::string{name});
  made.set_type(type);
  switch (type) {
      // clang-format off
    case Attribute::INT: made.set_int_value(given.single<std::int32_t>()); break;
    case Attribute::FLOAT: made.set_float_value(given.single<float>()); break;
    case Attribute::STRING: made.set_string_value(given.single<std::string>()); break;
    case Attribute::INTS: given.list(*made.mutable_ints()); break;
    case Attribute::FLOATS: given.list(*made.mutable_floats()); break;
    case Attribute::STRINGS: given.list(*made.mutable_strings()); break;
    case Attribute::BOOL: made.set_bool_value(given.single<bool>()); break;
    case Attribute::INT64: made.set_int64_value(given.single<std::int64_t>()); break;
    case Attribute::DOUBLE: made.set_double_value(given.single<double>()); break;
    case Attribute::INT64S: given.list(*made.mutable_int64s()); break;
      // clang-format on
  }
  return made;
}

void check_attribute(const attribute_rule& rule, const Attribute& attribute) {
  if (attribute.type() != rule.type()) {
    refuse("'{}' is given as {}, but its type is {}", rule.name(), to_string(attribute.type()),
           to_string(rule.type()));
  }
  std::visit([&](const auto& value) { check_value(rule, value); }, value_of(attribute).value);
}

std::vector<std::string> argument_names(const operator_schema& schema) {
  std::vector<std::string> names;
  const auto add = [&](const auto& list) {
    for (const auto& entry : list) {
      names.push_back(entry.name());
    }
  };
  add(schema.inputs());
  add(schema.outputs());
  add(schema.attributes());
  return names;
}

}  // namespace troupe
