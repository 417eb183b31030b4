#include <troupe/actors/collectives/algorithms/elements.hpp>
#include <troupe/messages/arrays/copy_bytes.hpp>

#include <algorithm>
#include <cstring>

namespace troupe {
namespace {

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
  for (std::int64_t done = 0; done < count;) {
    auto* row = const_cast<std::byte*>(view.data());
    std::int64_t rest = first + done;
    const std::int64_t length = std::min(count - done, shape.back() - (rest % shape.back()));
    for (std::size_t axis = shape.size(); axis-- > 0; rest /= shape[axis]) {
      row += rest % shape[axis] * strides[axis];
    }
    if (strides.back() == width) {
      copy(row, done * width, length * width);
    } else {
      visit(view.type(), [&](auto zero) {
        for (std::int64_t i = 0; i < length; ++i) {
          copy(row + (i * strides.back()), (done + i) * width, std::int64_t{sizeof zero});
        }
      });
    }
    done += length;
  }
}

}  // namespace

void pack(const array_view& source, std::int64_t first, std::int64_t count, std::byte* target) {
  if (count > 0) {
    for_each_stretch(source, first, count,
                     [&](const std::byte* from, std::int64_t offset, std::int64_t bytes) {
                       copy_stretch(target + offset, from, bytes);
                     });
  }
}

void unpack(const std::byte* source, const array_view& target, std::int64_t first, std::int64_t count) {
  if (count > 0 && (!target.contiguous() || source != element_at(target, first))) {
    for_each_stretch(target, first, count, [&](std::byte* to, std::int64_t offset, std::int64_t bytes) {
      copy_stretch(to, source + offset, bytes);
    });
  }
}

}  // namespace troupe
