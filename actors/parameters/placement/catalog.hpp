#pragma once

#include <troupe/actors/parameters/options.hpp>
#include <troupe/kernels/operator_registry.hpp>
#include <troupe/messages/array.hpp>
#include <troupe/messages/schemas/parameters.pb.h>

#include <absl/container/flat_hash_map.h>

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace troupe {

/// Positions in the one list that holds the elements of all parameters, in the catalog's order.
struct range {
  std::int64_t first = 0;
  std::int64_t end = 0;

  [[nodiscard]] std::int64_t size() const noexcept { return end - first; }

  /// What this has in common with `other`. It lies within this range even if it is empty.
  [[nodiscard]] range within(const range& other) const {
    const std::int64_t start = std::clamp(other.first, first, end);
    return {start, std::clamp(other.end, start, end)};
  }

  /// This range's elements of `values`, which holds those of `whole`.
  [[nodiscard]] array of(const array& values, const range& whole) const {
    return values.part(size() == 0 ? 0 : first - whole.first, size());
  }
};

/// The parameters and tables of a service, and where they lie. It never changes.
class catalog {
public:
  /// Pieces split the list at multiples of this, and a norm is summed in such blocks.
  static constexpr std::int64_t block_size = 1024;

  explicit catalog(proto::Catalog wire);

  [[nodiscard]] const proto::Catalog& wire() const noexcept { return wire_; }
  [[nodiscard]] int parameters() const { return wire_.parameters_size(); }
  [[nodiscard]] const std::string& name(int parameter) const { return wire_.parameters(parameter).name(); }
  [[nodiscard]] const array_spec& spec(int parameter) const { return specs_[parameter]; }
  [[nodiscard]] non_finite on_non_finite() const { return static_cast<non_finite>(wire_.non_finite()); }

  [[nodiscard]] element_type gradient_type(int parameter) const {
    return wire_.has_gradient_type() ? static_cast<element_type>(wire_.gradient_type())
                                     : spec(parameter).type;
  }
  /// Whether every node of the fixed sum is rounded to bfloat16. Other 16-bit gradients are added as float32.
  [[nodiscard]] bool rounds_sums() const {
    return wire_.gradient_type() == static_cast<std::uint32_t>(element_type::bfloat16);
  }

  /// Whether an update needs every shard's view before any applies it.
  [[nodiscard]] bool needs_votes() const;

  /// These throw, suggesting the nearest name, if there is no such parameter or table.
  [[nodiscard]] int parameter_named(std::string_view name) const;
  [[nodiscard]] int table_named(const std::string& name) const;
  [[nodiscard]] bool is_table(const std::string& name) const { return tables_.contains(name); }

  /// The optimizers' numbers. Throws likewise.
  [[nodiscard]] std::span<const int> optimizers_in(const std::string& group) const;

  [[nodiscard]] array_spec rows_spec(int table, std::int64_t rows) const {
    return {element_type::float32, {rows, wire_.tables(table).width()}};
  }

  /// Whether the parameters are aligned. The gaps between them are zeros, which no checkpoint stores.
  [[nodiscard]] bool has_gaps() const { return wire_.alignment() > 1; }

  /// Those of parameters `[first, end)`, each with the gap after it.
  [[nodiscard]] range elements(int first, int end) const { return {starts_.at(first), starts_.at(end)}; }
  [[nodiscard]] range elements(const proto::Span& span) const { return elements(span.first(), span.end()); }
  [[nodiscard]] range all_elements() const { return elements(0, parameters()); }

  /// One parameter's, with no gap.
  [[nodiscard]] range elements(int parameter) const { return {starts_.at(parameter), ends_.at(parameter)}; }

  /// The parameter that holds an element.
  [[nodiscard]] int parameter_at(std::int64_t position) const;

  /// One parameter's part of the whole list, in its shape.
  [[nodiscard]] array part(const array& all, int parameter) const;
  [[nodiscard]] array part(const array& all, std::string_view name) const {
    return part(all, parameter_named(name));
  }

  /// The fewest spans that hold these parameters, which rise.
  [[nodiscard]] std::vector<proto::Span> spans_of(std::span<const int> listed) const;
  [[nodiscard]] array_spec spec(const proto::Span& span) const {
    return {spec(span.first()).type, {elements(span).size()}};
  }

  /// The end of the *segment* that holds a parameter: the longest run with its type and its optimizer.
  [[nodiscard]] int segment_end(int parameter) const { return segment_ends_[parameter]; }

  /// Consecutive ranges whose bytes differ by two blocks at most.
  [[nodiscard]] std::vector<range> split(int parts) const;
  [[nodiscard]] std::int64_t size_bytes() const;

private:
  [[noreturn]] void unknown(const std::string& name, bool table_wanted) const;

  proto::Catalog wire_;
  std::vector<array_spec> specs_;
  std::vector<std::int64_t> starts_{0};
  std::vector<std::int64_t> ends_;
  std::vector<int> segment_ends_;
  absl::flat_hash_map<std::string, int> parameters_;
  absl::flat_hash_map<std::string, int> tables_;
  absl::flat_hash_map<std::string, std::vector<int>> groups_;
};

[[nodiscard]] inline consistency consistency_of(const proto::Catalog& wire) {
  return consistency::parse(wire.consistency());
}

/// The name of the device on which the shard of that node has its values.
[[nodiscard]] inline const std::string& shard_device_on(std::uint64_t node, const proto::Service& service) {
  const auto own = service.own_devices().find(node);
  return own != service.own_devices().end() ? own->second : service.device();
}

/// The type in which a shard keeps a parameter: 16-bit floats have float32 master weights.
[[nodiscard]] constexpr element_type master_type(element_type type) {
  return is_float(type) && size_of(type) == 2 ? element_type::float32 : type;
}

}  // namespace troupe
