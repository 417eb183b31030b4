#pragma once

#include <troupe/actors/parameters/exchange.hpp>
#include <troupe/actors/parameters/parameter_client.hpp>
#include <troupe/messages/buffer_pool.hpp>

namespace troupe {

// These turn a client's names and views into spans and arrays, and back. They throw if a name, type or size
// is wrong. Neighbours in the catalog share a span, so many small parameters cost about what one large does.

/// Gives a contiguous gradient as an array if it need not be copied.
using borrow_function = std::function<std::optional<array>(const array_view&)>;

/// `borrow`, which may be empty, is asked about the large ones.
void add_gradients(exchange& request, const catalog& contents, const std::vector<gradient>& gradients,
                   int trainer, buffer_pool& buffers, const borrow_function& borrow);

/// Returns the parameters' numbers, in the order asked.
[[nodiscard]] std::vector<int> add_pull(exchange& request, const catalog& contents,
                                        const std::vector<std::string>& names, buffer_pool& buffers);

[[nodiscard]] std::vector<pulled> read_pull(const message<proto::Exchanged>& answer, const proto::Pull& pull,
                                            const catalog& contents, std::span<const int> asked);

}  // namespace troupe
