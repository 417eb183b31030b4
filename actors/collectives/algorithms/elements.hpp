#pragma once

// Runs of a view's elements, counted in C order. Strided views are packed and unpacked a run at a time, so
// that they need no copy of the whole.

#include <troupe/messages/array_view.hpp>

#include <cstddef>
#include <cstdint>

namespace troupe {

/// Copies `count` elements from position `first` on to `target`.
void pack(const array_view& source, std::int64_t first, std::int64_t count, std::byte* target);

/// The reverse. Does nothing if `source` is those very elements.
void unpack(const std::byte* source, const array_view& target, std::int64_t first, std::int64_t count);

/// Where an element of a contiguous view is.
[[nodiscard]] inline std::byte* element_at(const array_view& view, std::int64_t position) {
  return const_cast<std::byte*>(view.data()) + (position * size_of(view.type()));
}

}  // namespace troupe
