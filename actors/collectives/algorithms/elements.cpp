#include <troupe/actors/collectives/algorithms/elements.hpp>
#include <troupe/messages/arrays/copy_bytes.hpp>

#include <algorithm>
#include <cstdlib>
#include <cstring>

namespace troupe {
namespace {

constexpr std::int64_t cache_line = 64;

void copy_stretch(std::byte* target, const std::byte* source, std::int64_t bytes) {
  if (bytes <= 8) {  // One element of a strided view, whose size the compiler knows.
    std::memcpy(target, source, bytes);
  } else {
    copy_bytes(target, source, bytes);
  }
}

/// Calls `copy(in_view, packed_offset, bytes)` for each stretch without gaps.
template <class Copy>
void for_each_stretch(const array_view& view, std::int64_t first, std::int64_t count, const Copy& copy) {
  const std::int64_t width = size_of(view.type());
  if (view.contiguous()) {
    copy(element_at(view, first), 0, count * width);
    return;
  }
  const extents& shape = view.shape();
  const extents strides = view.strides();
  const std::int64_t columns = shape.back();
  const std::int64_t column_stride = strides.back();
  const std::int64_t row_stride = shape.size() > 1 ? strides.rbegin()[1] : column_stride;
  for (std::int64_t done = 0; done < count;) {
    auto* row = const_cast<std::byte*>(view.data());
    const std::int64_t next = first + done;
    std::int64_t rest = next;
    for (std::size_t axis = shape.size(); axis-- > 0; rest /= shape[axis]) {
      row += rest % shape[axis] * strides[axis];
    }
    const std::int64_t length = std::min(count - done, columns - (next % columns));
    // In a transposed view one cache line has a column of several rows, so those are copied together.
    std::int64_t rows = 1;
    if (length == columns && column_stride != width && std::abs(row_stride) < std::abs(column_stride)) {
      const std::int64_t height = shape.rbegin()[1];
      rows = std::min({cache_line / width, (count - done) / columns, height - (next / columns % height)});
    }
    if (column_stride == width) {
      copy(row, done * width, length * width);
    } else {
      visit(view.type(), [=](auto zero) {
        constexpr std::int64_t size = sizeof zero;
        for (std::int64_t column = 0; column < length; ++column) {
          std::byte* const top = row + (column * column_stride);
          if (rows > 1) {  // The processor cannot follow that many runs by itself.
            __builtin_prefetch(top + (2 * rows * row_stride));
          }
          for (std::int64_t down = 0; down < rows; ++down) {
            copy(top + (down * row_stride), (done + (down * columns) + column) * size, size);
          }
        }
      });
    }
    done += rows * length;
  }
}

}  // namespace

void pack(const array_view& source, std::int64_t first, std::int64_t count, std::byte* target) {
  if (count > 0) {
    for_each_stretch(source, first, count,
                     [target](const std::byte* from, std::int64_t offset, std::int64_t bytes) {
                       copy_stretch(target + offset, from, bytes);
                     });
  }
}

void unpack(const std::byte* source, const array_view& target, std::int64_t first, std::int64_t count) {
  if (count > 0 && (!target.contiguous() || source != element_at(target, first))) {
    for_each_stretch(target, first, count, [source](std::byte* to, std::int64_t offset, std::int64_t bytes) {
      copy_stretch(to, source + offset, bytes);
    });
  }
}

}  // namespace troupe
