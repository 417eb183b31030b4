#pragma once

#include <troupe/messages/array_view.hpp>

#include <functional>

namespace troupe {

/// Whether two contiguous views share a byte. Strided ones may interleave, and are not looked at.
[[nodiscard]] inline bool surely_overlap(const array_view& left, const array_view& right) {
  return left.contiguous() && right.contiguous() && left.size() > 0 && right.size() > 0 &&
         std::less{}(left.data(), right.data() + right.size_bytes()) &&
         std::less{}(right.data(), left.data() + left.size_bytes());
}

}  // namespace troupe
