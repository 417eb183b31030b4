#pragma once

#include <troupe/actors/devices/client/array_copier.hpp>
#include <troupe/actors/parameters/placement/catalog.hpp>
#include <troupe/messages/arrays/buffer_pool.hpp>
#include <troupe/messages/error.hpp>
#include <troupe/messages/message.hpp>

#include <optional>
#include <vector>

namespace troupe {

struct row_batch {
  array keys;    ///< uint64.
  array values;  ///< float32, a row for each key.
};

/// A proto::Exchange with its arrays told apart. They hold whole spans and all keys on a client's side, and
/// one shard's pieces on the other.
struct exchange {
  proto::Exchange body;
  std::vector<array> gradients;
  std::vector<row_batch> rows;
  std::vector<array> targets;
  array keys;

  /// Throws if the number of arrays is wrong.
  [[nodiscard]] static exchange from(message<proto::Exchange> packed);
  [[nodiscard]] message<proto::Exchange> pack() &&;

  [[nodiscard]] const array& gradient(int partial, int span) const {
    return gradients[(partial * body.push().spans_size()) + span];
  }

  /// Throws unless this fits a shard that holds `held` of `contents`.
  void check(const catalog& contents, const range& held) const;
};

[[nodiscard]] bool same_spans(const google::protobuf::RepeatedPtrField<proto::Span>& left,
                              const google::protobuf::RepeatedPtrField<proto::Span>& right);

/// Throws unless `weight` is 0, or one whose sums a float32 can divide by.
void check_weight(std::string_view owner, double weight);

/// A copy of a table's gradients, on the host. Throws unless they are a row of float32 for each key.
[[nodiscard]] row_batch copy_rows(const catalog& contents, int table, std::span<const std::uint64_t> keys,
                                  const array_view& gradients, buffer_pool& buffers,
                                  const array_copier& carrier);

}  // namespace troupe
