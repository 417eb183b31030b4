#pragma once

// From a user's optimizer options to the operator of one step. kernels/operators/optimizers.cpp describes the
// shape of operator that this relies on.

#include <troupe/actors/parameters/options.hpp>
#include <troupe/actors/parameters/placement/catalog.hpp>
#include <troupe/kernels/operator_registry.hpp>
#include <troupe/messages/schemas/parameters.pb.h>

#include <optional>
#include <span>
#include <string>
#include <vector>

namespace troupe {

[[nodiscard]] bool is_optimizer(const operator_schema& schema);

/// Row-wise Adagrad is for tables, and is no operator. It has Adagrad's settings and slots.
[[nodiscard]] inline bool is_row_wise(std::string_view type) {
  return type == "rowwise_adagrad";
}

/// Throws if there is no such operator.
[[nodiscard]] inline const operator_schema& optimizer_schema(std::string_view type,
                                                             const operator_registry& operators) {
  return operators.at(is_row_wise(type) ? "adagrad" : type).schema;
}

/// The slots that an optimizer updates in place: "Weights", and then its state.
[[nodiscard]] std::vector<std::string> optimizer_slots(const operator_schema& schema);

/// Throws if an option is out of range, or the operator does not take the settings. Equal meanings give equal
/// results. `steps` is the length of the run, if it has one.
[[nodiscard]] proto::Optimizer check_optimizer(const optimizer_options& options,
                                               const operator_registry& operators,
                                               std::optional<std::int64_t> steps);

/// Such as "adam, rate 0.001, cosine over 4690 steps, beta1 0.8". Checkpoints store this text.
[[nodiscard]] std::string to_string(const proto::Optimizer& optimizer);

/// Steps count from 0.
[[nodiscard]] double rate_at(const proto::Optimizer& optimizer, std::int64_t step);

/// Gives a push each optimizer's rate at `step`, with the caller's changes. Throws if one is not valid.
void add_settings(proto::Push& push, const catalog& contents, std::int64_t step,
                  std::span<const group_settings> changes, const operator_registry& operators);

/// Throws as `add_settings` would, and looks at this group only.
void check_change(const catalog& contents, std::int64_t step, const group_settings& change,
                  const operator_registry& operators);

struct optimizer_step {
  std::vector<std::string> variables;  ///< One for each of `optimizer_slots`.
  std::vector<std::string> gradients;
  std::vector<std::int64_t> positions;
  std::vector<std::string> copies;
  double divisor = 1;
  std::int64_t number = 1;

  [[nodiscard]] operator_descriptor describe(const operator_schema& schema, const proto::Optimizer& optimizer,
                                             const proto::Push::Settings& now) const;
};

}  // namespace troupe
