#pragma once

#include <troupe/actors/parameters/keys.hpp>
#include <troupe/messages/hashing/mix.hpp>

#include <functional>
#include <vector>

namespace troupe {

struct row_batch {
  array keys;    ///< uint64 or int64.
  array values;  ///< float32, a row for each key.
};

using key_filter = std::function<bool(std::uint64_t)>;

/// Which of `buckets` holds a table's row.
[[nodiscard]] inline int bucket_of(std::uint64_t key, int buckets) {
  return static_cast<int>(((mix(0, key) >> 32U) * static_cast<std::uint64_t>(buckets)) >> 32U);
}

[[nodiscard]] constexpr element_type key_type(bool is_signed) {
  return is_signed ? element_type::int64 : element_type::uint64;
}

[[nodiscard]] array key_array(std::vector<std::uint64_t> keys, bool is_signed);
[[nodiscard]] inline array key_array(const key_span& keys) {
  return key_array({keys.begin(), keys.end()}, keys.is_signed());
}

/// The keys of all lists in one, rising. They are signed if those of any list are.
[[nodiscard]] array sorted_keys(std::span<const array> lists);

/// The batch itself, if it has no other rows.
[[nodiscard]] row_batch rows_where(const row_batch& all, const key_filter& is_wanted);

/// Sums each key's rows: those of one position in order, and the positions in the fixed tree. The batches
/// come in order of their positions.
[[nodiscard]] row_batch sum_rows(std::span<const std::pair<std::int64_t, row_batch>> batches,
                                 std::int64_t width);

}  // namespace troupe
