#include <troupe/messages/arrays/overlap.hpp>

#include <algorithm>
#include <utility>
#include <vector>

namespace troupe {
namespace {

/// Gives the addresses of a view's elements.
class element_addresses {
public:
  explicit element_addresses(const array_view& view)
      : start_{reinterpret_cast<std::intptr_t>(view.data())},
        shape_{view.shape()},
        strides_{view.strides()} {}

  /// `position` counts in C order.
  [[nodiscard]] std::intptr_t at(std::int64_t position) const {
    std::intptr_t address = start_;
    for (std::size_t axis = shape_.size(); axis-- > 0; position /= shape_[axis]) {
      address += position % shape_[axis] * strides_[axis];
    }
    return address;
  }

private:
  std::intptr_t start_;
  extents shape_;
  extents strides_;
};

/// The first byte that a view with elements touches, and the one after its last.
std::pair<std::intptr_t, std::intptr_t> bounds_of(const array_view& view) {
  auto first = reinterpret_cast<std::intptr_t>(view.data());
  if (view.contiguous()) {
    return {first, first + view.size_bytes()};
  }
  std::intptr_t end = first + size_of(view.type());
  const extents strides = view.strides();
  for (std::size_t axis = 0; axis < strides.size(); ++axis) {
    (strides[axis] < 0 ? first : end) += strides[axis] * (view.shape()[axis] - 1);
  }
  return {first, end};
}

}  // namespace

bool overlap(const array_view& left, const array_view& right) {
  if (left.size() == 0 || right.size() == 0) {
    return false;
  }
  const auto [left_first, left_end] = bounds_of(left);
  const auto [right_first, right_end] = bounds_of(right);
  const std::intptr_t first = std::max(left_first, right_first);
  const std::intptr_t end = std::min(left_end, right_end);
  if (first >= end || (left.contiguous() && right.contiguous())) {
    return first < end;
  }
  // Elements are aligned to their size, so each lies in one cell of the larger, and two that share a cell
  // overlap.
  const std::intptr_t cell = std::max(size_of(left.type()), size_of(right.type()));
  std::vector<bool> taken(((end - 1) / cell) - (first / cell) + 1);
  const auto any_cell = [&](const array_view& view, const auto& visit) {
    const element_addresses addresses{view};
    for (std::int64_t position = 0; position < view.size(); ++position) {
      const std::intptr_t index = (addresses.at(position) / cell) - (first / cell);
      if (index >= 0 && index < std::ssize(taken) && visit(index)) {
        return true;
      }
    }
    return false;
  };
  any_cell(left, [&](std::intptr_t index) {
    taken[index] = true;
    return false;
  });
  return any_cell(right, [&](std::intptr_t index) { return static_cast<bool>(taken[index]); });
}

bool is_part_of(const array_view& part, const array_view& whole, std::int64_t first) {
  if (part.contiguous() && whole.contiguous()) {
    return part.data() == whole.data() + (first * size_of(whole.type()));
  }
  const element_addresses own{part};
  const element_addresses all{whole};
  for (std::int64_t position = 0; position < part.size(); ++position) {
    if (own.at(position) != all.at(first + position)) {
      return false;
    }
  }
  return true;
}

}  // namespace troupe
