#pragma once

#include <troupe/actors/parameters/options.hpp>
#include <troupe/kernels/operator_registry.hpp>
#include <troupe/messages/schemas/parameters.pb.h>

#include <map>
#include <optional>
#include <set>
#include <string>

namespace troupe {

/// Checks a user's parameters and options, and makes a catalog of them. A call that throws changes nothing.
class catalog_builder {
public:
  /// `steps` is the length of the run, if it has one.
  catalog_builder(const operator_registry& operators, optimizer_options usual,
                  std::optional<std::int64_t> steps)
      : operators_{operators}, usual_{std::move(usual)}, steps_{steps} {}

  void add(const std::string& name, const array_spec& spec,
           const std::optional<optimizer_options>& optimizer);
  void add(const table_options& table);

  [[nodiscard]] proto::Catalog finish(const consistency& mode, std::optional<double> clip_norm,
                                      non_finite policy) const;

private:
  void check_name(const std::string& name) const;
  int add_optimizer(const std::string& name, const std::optional<optimizer_options>& options);

  const operator_registry& operators_;
  optimizer_options usual_;
  std::optional<std::int64_t> steps_;
  proto::Catalog wire_;
  std::set<std::string> names_;
  std::map<std::string, int> optimizers_;  // Their numbers, by their bytes.
};

}  // namespace troupe
