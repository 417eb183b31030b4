#pragma once

// The arithmetic of PyTorch modules over tables. Sums go in the order of the ids, so the bits do not depend
// on threads or on the processor.

#include <troupe/actors/parameters/tables/row_batch.hpp>
#include <troupe/python/native/arrays.hpp>

#include <optional>
#include <vector>

namespace troupe::python {

/// A module's ids, each distinct key among them once, and then those keys' rows.
class lookup {
public:
  static constexpr std::uint32_t is_padding = -1;

  /// `ids` are int64, in any shape.
  lookup(const array_view& ids, std::optional<std::int64_t> padding);

  [[nodiscard]] bool has(const array_view& ids) const;
  [[nodiscard]] const array& keys() const noexcept { return keys_; }
  /// For each id, the number of its key.
  [[nodiscard]] std::span<const std::uint32_t> numbers() const noexcept { return numbers_; }

  /// Throws unless they are a matrix with a row for each key.
  void take_rows(loan rows);
  [[nodiscard]] const array_view& rows() const noexcept { return rows_.view; }

private:
  std::vector<std::int64_t> ids_;
  std::vector<std::uint32_t> numbers_;
  array keys_;
  loan rows_;
};

/// A lookup's ids cut into consecutive *bags*, each of which gives one row. Matrices are float32, with a row
/// for each bag, and their rows are contiguous.
class bags {
public:
  /// Throws unless `starts` rise from 0, and there is a weight for each id or none. The lookup must outlive
  /// it.
  bags(const lookup& ids, std::vector<std::int64_t> starts, std::vector<float> weights, bool takes_mean);

  void pool(const array_view& pooled) const;
  /// The gradient of each key's row, times `factor`.
  [[nodiscard]] row_batch spread(const array_view& gradients, float factor) const;
  /// The gradient of each id's weight.
  [[nodiscard]] array weigh(const array_view& gradients) const;

private:
  /// Calls `visit(the bag's row of the matrix, position of the id, number of its key, its share of the bag)`.
  template <class Visit>
  void for_each_id(const array_view& matrix, const Visit& visit) const;

  const lookup& ids_;
  std::vector<std::int64_t> starts_;  // And the end of the last.
  std::vector<float> weights_;
  bool takes_mean_;
  std::int64_t width_;
};

}  // namespace troupe::python
