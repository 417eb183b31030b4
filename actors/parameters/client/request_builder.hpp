#pragma once

#include <troupe/actors/parameters/parameter_client.hpp>
#include <troupe/actors/parameters/shard/exchange.hpp>
#include <troupe/messages/arrays/buffer_pool.hpp>

namespace troupe {

// These turn a client's names and views into spans and arrays, and back. They throw if a name, type or size
// is wrong. Neighbours in the catalog share a span, so many small parameters cost about what one large does.

/// Where a request's arrays come from.
struct request_memory {
  const array_copier& carrier;
  buffer_pool& buffers;

  array_copier::place gpu;  ///< If set, they are there instead.

  /// If set, it is asked about large contiguous gradients on the host, and gives those that need no copy.
  std::function<std::optional<array>(const array_view&)> borrow;
};

void add_gradients(exchange& request, const catalog& contents, const std::vector<gradient>& gradients,
                   int trainer, const request_memory& memory);

/// Returns the parameters' numbers, in the order asked.
[[nodiscard]] std::vector<int> add_pull(exchange& request, const catalog& contents,
                                        const std::vector<std::string>& names, const request_memory& memory);

[[nodiscard]] std::vector<pulled> read_pull(const message<proto::Exchanged>& answer, const proto::Pull& pull,
                                            const catalog& contents, std::span<const int> asked);

}  // namespace troupe
