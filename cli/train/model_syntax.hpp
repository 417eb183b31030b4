#pragma once

// The text of a model file. docs/model-files.md describes it.

#include <troupe/kernels/operator_registry.hpp>

#include <optional>
#include <string>
#include <vector>

namespace troupe::cli {

/// What the words FEATURES and CLASSES stand for in a shape.
struct data_shape {
  std::int64_t features;
  std::int64_t classes;
};

template <class T>
struct on_line {
  T value;
  int line = 0;  ///< Counted from 1.
};

struct parameter_entry {
  std::string name;
  extents shape;
  std::optional<double> bound;
  double mean = 0;
};

struct operator_entry {
  std::string type;
  std::vector<argument> arguments;
};

struct model_text {
  std::vector<on_line<parameter_entry>> parameters;
  std::vector<on_line<operator_entry>> operators;
  on_line<std::string> scores;  ///< If one of these two is absent, it is empty and its line is the last.
  on_line<std::string> loss;
};

/// Throws `errc::invalid_argument` with "SOURCE:LINE: cause".
[[noreturn]] void refuse_line(const std::string& source, int line, const std::string& cause);

[[nodiscard]] model_text parse_model(std::string_view text, const std::string& source,
                                     const operator_registry& operators, data_shape data);

}  // namespace troupe::cli
