#pragma once

#include <troupe/messages/array_view.hpp>

#include <cstdint>

namespace troupe {

/// Whether two views share a byte. Only strided ones that interleave cost a pass over their elements.
[[nodiscard]] bool overlap(const array_view& left, const array_view& right);

/// Whether `part` has the very elements of `whole` from position `first` on, in C order. They must be as
/// many.
[[nodiscard]] bool is_part_of(const array_view& part, const array_view& whole, std::int64_t first);

}  // namespace troupe
