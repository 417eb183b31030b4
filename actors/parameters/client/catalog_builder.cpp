#include <troupe/actors/parameters/client/catalog_builder.hpp>
#include <troupe/actors/parameters/placement/piece_map.hpp>
#include <troupe/actors/parameters/shard/optimizer.hpp>
#include <troupe/messages/arrays/array_header.hpp>
#include <troupe/messages/text/spelling.hpp>

#include <google/protobuf/stubs/common.h>

#include <algorithm>
#include <cmath>

namespace troupe {
namespace {

constexpr std::int64_t max_width = std::int64_t{1} << 20;
constexpr std::int64_t max_admit_after = 1'000'000;  // A float counts that far.

}  // namespace

void catalog_builder::check_name(const std::string& name) const {
  if (name.empty() || name == "__metadata__" || std::ranges::count(name, '\0') > 0 ||
      !google::protobuf::internal::IsStructurallyValidUTF8(name)) {
    refuse("'{}' cannot name a parameter: a name is UTF-8 without NUL, and neither empty nor __metadata__",
           printable(name));
  }
  if (names_.contains(name)) {
    refuse("two parameters are named '{}'", name);
  }
}

int catalog_builder::add_optimizer(const std::string& name, const std::optional<optimizer_options>& options) {
  const proto::Optimizer checked =
      explain_failure([&] { return fmt::format("the optimizer of '{}'", name); },
                      [&] { return check_optimizer(options.value_or(usual_), operators_, steps_); });
  const auto [known, is_new] = optimizers_.try_emplace(checked.SerializeAsString(), wire_.optimizers_size());
  if (is_new) {
    *wire_.add_optimizers() = checked;
  }
  return known->second;
}

void catalog_builder::add(const std::string& name, const array_spec& spec,
                          const std::optional<optimizer_options>& optimizer) {
  check_name(name);
  if (optimizer && !is_float(spec.type)) {
    refuse("parameter '{}' is {}; integers are added to, and take no optimizer", name, to_string(spec));
  }
  const int index = is_float(spec.type) ? add_optimizer(name, optimizer) : -1;
  if (index >= 0 && is_row_wise(wire_.optimizers(index).type())) {
    refuse("rowwise_adagrad is for tables, and '{}' is a parameter", name);
  }
  proto::Catalog::Parameter& entry = *wire_.add_parameters();
  entry.set_name(*names_.insert(name).first);
  write_spec(spec, *entry.mutable_spec());
  entry.set_optimizer(index);
}

void catalog_builder::add(const table_options& table) {
  check_name(table.name);
  if (table.width < 1 || table.width > max_width) {
    refuse("the width of table '{}' must be from 1 to {}, not {}", table.name, max_width, table.width);
  }
  if (!std::isfinite(table.bound) || table.bound < 0 || table.memory_limit < 0) {
    refuse("the 'bound' and 'memory_limit' of table '{}' must be finite and not negative", table.name);
  }
  if (table.admit_after < 1 || table.admit_after > max_admit_after) {
    refuse("the 'admit_after' of table '{}' must be from 1 to {}, not {}", table.name, max_admit_after,
           table.admit_after);
  }
  if (table.evict_after < 0) {
    refuse("the 'evict_after' of table '{}' must not be negative", table.name);
  }
  if (table.max_rows != 0 && table.max_rows < piece_map::least_buckets) {
    refuse("the 'max_rows' of table '{}' must be 0 or at least {}, not {}", table.name,
           piece_map::least_buckets, table.max_rows);
  }
  const int index = add_optimizer(table.name, table.optimizer);
  proto::Catalog::Table& entry = *wire_.add_tables();
  entry.set_name(*names_.insert(table.name).first);
  entry.set_width(table.width);
  entry.set_optimizer(index);
  entry.set_seed(table.seed);
  entry.set_bound(table.bound);
  entry.set_memory_limit(table.memory_limit);
  entry.set_admit_after(table.admit_after > 1 ? table.admit_after : 0);
  entry.set_evict_after(table.evict_after);
  entry.set_max_rows(table.max_rows);
}

proto::Catalog catalog_builder::finish(const consistency& mode, std::optional<double> clip_norm,
                                       non_finite policy) const {
  if (clip_norm && (std::isnan(*clip_norm) || *clip_norm <= 0)) {
    refuse("'clip_norm' must be above 0, not {}", *clip_norm);
  }
  for (const proto::Catalog::Table& table : wire_.tables()) {
    if (names_.contains(table.name() + ".keys")) {
      refuse("the name '{0}.keys' is needed for exporting the keys of table '{0}'", table.name());
    }
  }
  proto::Catalog finished = wire_;
  finished.set_consistency(to_string(mode));
  finished.set_clip_norm(clip_norm.value_or(0));
  finished.set_non_finite(static_cast<std::uint32_t>(policy));
  return finished;
}

}  // namespace troupe
