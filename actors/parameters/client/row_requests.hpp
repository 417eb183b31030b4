#pragma once

// From a caller's keys and rows to the parts of an exchange, for clients and training loops alike.

#include <troupe/actors/parameters/shard/exchange.hpp>

namespace troupe {

/// Adds copies of a caller's rows to a push, at one position of the fixed tree. Its functions throw unless
/// the values are a row of float32 for each key.
struct row_adder {
  exchange& request;
  const catalog& contents;
  std::int64_t position;
  buffer_pool& buffers;
  const array_copier& carrier;

  [[nodiscard]] const row_batch& add_gradients(const std::string& table, const key_span& keys,
                                               const array_view& values) const;
  /// The same with no copy, for a matrix on the host that nobody will change.
  [[nodiscard]] const row_batch& take_gradients(const std::string& table, const key_span& keys,
                                                array values) const;
  /// It also throws unless they are finite.
  void load(const std::string& table, const key_span& keys, const array_view& values) const;
  void remove(const std::string& table, const key_span& keys) const;
};

/// These two have copied the keys when they return.
[[nodiscard]] exchange pull_of_rows(const catalog& contents, std::span<const row_request> requests);
[[nodiscard]] exchange pull_of_keys(const catalog& contents, const std::string& table);

}  // namespace troupe
