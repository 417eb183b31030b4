#pragma once

// Options come as Python objects whose attributes have the names that the package documents.

#include <troupe/actors/checkpoints/options.hpp>
#include <troupe/actors/parameters/keys.hpp>
#include <troupe/actors/parameters/options.hpp>
#include <troupe/python/native/arrays.hpp>
#include <troupe/runtime/time.hpp>

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

namespace troupe::python {

template <class T>
[[nodiscard]] T field(nb::handle options, const char* name) {
  const nb::object given = options.attr(name);
  T value{};
  if (!nb::try_cast(given, value)) {
    refuse("'{}' cannot be {}", name, nb::repr(given).c_str());
  }
  return value;
}

/// `names` are in the order of the enumerators.
template <class Choice>
[[nodiscard]] Choice choice(std::string_view what, const std::string& name,
                            const std::vector<std::string>& names) {
  const auto found = std::ranges::find(names, name);
  if (found == names.end()) {
    refuse("unknown {} '{}'; the choices are {}", what, name, fmt::join(names, ", "));
  }
  return static_cast<Choice>(found - names.begin());
}

/// All of `str(given)`, with any NUL. Throws if it has a lone surrogate.
[[nodiscard]] std::string name_in(nb::handle given);

[[nodiscard]] duration to_duration(double seconds);
[[nodiscard]] std::optional<duration> to_duration(std::optional<double> seconds);
[[nodiscard]] std::optional<duration> seconds_field(nb::handle options, const char* name);

/// From a mapping of names to numbers, strings, or lists of one of those.
[[nodiscard]] std::vector<argument> read_arguments(nb::handle mapping);

/// Nothing for None.
[[nodiscard]] std::optional<optimizer_options> read_optimizer(nb::handle optimizer);
/// The requests in a list of (table, keys), with what keeps their memory.
struct row_requests {
  explicit row_requests(const nb::list& given);

  std::vector<loan> keys;
  std::vector<row_request> all;
};

[[nodiscard]] table_options read_table(nb::handle table);
[[nodiscard]] checkpoint_options read_checkpoints(nb::handle checkpoints);
[[nodiscard]] non_finite read_non_finite(nb::handle options);

}  // namespace troupe::python
