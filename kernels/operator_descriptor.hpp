#pragma once

#include <troupe/messages/operator.pb.h>

#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

namespace troupe {

using operator_schema = proto::OperatorSchema;
using operator_descriptor = proto::OperatorDescriptor;

namespace detail {

/// Stands for a temporary output until the operator is instantiated.
inline constexpr std::string_view temporary_name = "@TEMP@";

}  // namespace detail

/// Stands for an output that nobody wants.
inline constexpr std::string_view unused_name = "@UNUSED@";

/// The variables for a slot, or the value of an attribute.
struct argument_value {
  using variant = std::variant<bool, std::int64_t, double, std::string, std::vector<std::int64_t>,
                               std::vector<double>, std::vector<std::string>>;

  argument_value(bool flag) : value{flag} {}
  argument_value(std::integral auto number) : value{static_cast<std::int64_t>(number)} {}
  argument_value(std::floating_point auto number) : value{static_cast<double>(number)} {}
  argument_value(const char* text) : value{std::string{text}} {}
  argument_value(std::string text) : value{std::move(text)} {}
  argument_value(std::string_view text) : value{std::string{text}} {}

  template <class T>
  argument_value(const std::vector<T>& list) : value{widen<T>(list)} {}
  template <class T>
  argument_value(std::initializer_list<T> list) : value{widen<T>(list)} {}

  variant value;

private:
  template <class T>
  static variant widen(const auto& list) {
    using wide = std::conditional_t<std::integral<T>, std::int64_t,
                                    std::conditional_t<std::floating_point<T>, double, std::string>>;
    return std::vector<wide>(list.begin(), list.end());
  }
};

/// Such as `{"X", "a"}`, `{"W", {"w1", "w2"}}` or `{"factor", 0.5}`.
struct argument {
  std::string name;
  argument_value value;
};

/// Describes one use of an operator, from arguments in any order. Throws, naming the operator and the
/// argument, if one is unknown, repeated, missing, of the wrong type or out of bounds.
[[nodiscard]] operator_descriptor make_descriptor(const operator_schema& schema,
                                                  const std::vector<argument>& arguments);

namespace proto {

/// Compares descriptors whole.
bool operator==(const OperatorDescriptor& left, const OperatorDescriptor& right);

}  // namespace proto
}  // namespace troupe
