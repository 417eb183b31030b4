#include <troupe/messages/array_view.hpp>
#include <troupe/messages/text/fail.hpp>

#include <algorithm>
#include <cstring>
#include <utility>

namespace troupe {
namespace {

constexpr std::size_t max_dimensions = 64;  // As in NumPy.

extents c_order_strides(const array_spec& spec) {
  extents strides(spec.shape.size());
  std::int64_t stride = size_of(spec.type);
  for (std::size_t axis = strides.size(); axis-- > 0;) {
    strides[axis] = stride;
    stride *= std::max<std::int64_t>(spec.shape[axis], 1);
  }
  return strides;
}

/// The bytes that a view's elements touch, relative to its first element.
struct reach {
  std::int64_t low = 0;
  std::int64_t high = 0;
};

reach reach_of(const array_spec& spec, const extents& strides) {
  reach bytes{.high = size_of(spec.type)};
  for (std::size_t axis = 0; axis < strides.size(); ++axis) {
    std::int64_t distance = 0;
    std::int64_t& end = strides[axis] < 0 ? bytes.low : bytes.high;
    if (__builtin_mul_overflow(strides[axis], spec.shape[axis] - 1, &distance) ||
        __builtin_add_overflow(end, distance, &end)) {
      refuse("strides [{}] overflow for {}", fmt::join(strides, ", "), to_string(spec));
    }
  }
  return bytes;
}

bool overlap(const array_view& left, const array_view& right) {
  const auto bounds = [](const array_view& view) {
    const reach bytes = reach_of(view.spec(), view.strides());
    const auto start = reinterpret_cast<std::uintptr_t>(view.data());
    return std::pair{start + bytes.low, start + bytes.high};
  };
  const auto [left_low, left_high] = bounds(left);
  const auto [right_low, right_high] = bounds(right);
  return left_low < right_high && right_low < left_high;
}

extents without_ones(extents shape) {
  std::erase(shape, 1);
  return shape;
}

/// One dimension of a copy.
struct axis_walk {
  std::int64_t length;
  std::int64_t source_stride;
  std::int64_t target_stride;
};

template <std::int64_t Size>
void copy_axes(const std::byte* source, std::byte* target, std::span<const axis_walk> axes) {
  const auto [length, source_stride, target_stride] = axes.front();
  if (axes.size() > 1) {
    for (std::int64_t i = 0; i < length; ++i) {
      copy_axes<Size>(source + (i * source_stride), target + (i * target_stride), axes.subspan(1));
    }
  } else if (source_stride == Size && target_stride == Size) {
    std::memcpy(target, source, length * Size);
  } else {
    for (std::int64_t i = 0; i < length; ++i) {
      std::memcpy(target + (i * target_stride), source + (i * source_stride), Size);
    }
  }
}

void copy_strided(const array_view& source, const array_view& target) {
  const extents shape = without_ones(target.contiguous() ? source.shape() : target.shape());
  const extents source_strides = source.reshaped(shape).strides();
  const extents target_strides = target.reshaped(shape).strides();
  std::vector<axis_walk> axes;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (target_strides[axis] == 0) {
      refuse("cannot write to a view with a stride of 0: its elements share memory");
    }
    axes.push_back({shape[axis], source_strides[axis], target_strides[axis]});
  }
  visit(source.type(),
        [&](auto zero) { copy_axes<sizeof zero>(source.data(), target.writable_data(), axes); });
}

}  // namespace

std::int64_t array_spec::size() const {
  if (shape.size() > max_dimensions) {
    refuse("an array has {} dimensions, and the limit is {}", shape.size(), max_dimensions);
  }
  // Lengths of 0 count as 1 for overflow, so that the strides of an empty array fit too.
  std::int64_t bytes = size_of(type);
  bool empty = false;
  for (const std::int64_t length : shape) {
    if (length < 0) {
      refuse("{} has a negative length", to_string(*this));
    }
    empty = empty || length == 0;
    if (__builtin_mul_overflow(bytes, std::max<std::int64_t>(length, 1), &bytes)) {
      refuse("the size of {} overflows 64 bits", to_string(*this));
    }
  }
  return empty ? 0 : bytes / size_of(type);
}

std::string to_string(const array_spec& spec) {
  return fmt::format("{}[{}]", to_string(spec.type), fmt::join(spec.shape, ", "));
}

array_view::array_view(void* data, array_spec spec, view_options options)
    : data_{static_cast<std::byte*>(data)},
      spec_{std::move(spec)},
      size_{spec_.size()},
      options_{std::move(options)} {
  extents& strides = options_.strides;
  if (!strides.empty() && strides.size() != shape().size()) {
    refuse("{} strides for the {} dimensions of {}", strides.size(), shape().size(), to_string(spec_));
  }
  if (options_.stream == 0U) {
    refuse("stream 0 is ambiguous; use 1 for the legacy default stream or 2 for the per-thread one");
  }
  if (size_ == 0) {
    strides.clear();
    return;
  }
  if (data == nullptr) {
    refuse("null pointer for the data of {}", to_string(spec_));
  }
  if (reinterpret_cast<std::uintptr_t>(data) % size_of(type()) != 0) {
    refuse("misaligned data: the address of {} is not a multiple of {}", to_string(spec_), size_of(type()));
  }
  if (strides.empty()) {
    return;
  }
  const extents packed = c_order_strides(spec_);
  for (std::size_t axis = 0; axis < strides.size(); ++axis) {
    if (shape()[axis] == 1) {
      strides[axis] = packed[axis];  // Never stepped along, and producers put anything here.
    } else if (strides[axis] % size_of(type()) != 0) {
      refuse("misaligned strides: {} is not a multiple of {}", strides[axis], size_of(type()));
    }
  }
  reach_of(spec_, strides);
  if (strides == packed) {
    strides.clear();
  }
}

extents array_view::strides() const {
  return contiguous() ? c_order_strides(spec_) : options_.strides;
}

std::byte* array_view::writable_data() const {
  if (read_only()) {
    refuse(
        "cannot write through a read-only view of {}. An array that was sent or received is frozen; "
        "use array::copy_of",
        to_string(spec_));
  }
  return data_;
}

void array_view::check_access(element_type wanted, bool writing) const {
  if (wanted != type()) {
    refuse("cannot use {} as {}", to_string(spec_), to_string(wanted));
  }
  if (on_gpu()) {
    refuse("{} is in GPU memory, where host memory is needed", to_string(spec_));
  }
  if (writing) {
    std::ignore = writable_data();
  }
}

void array_view::check_contiguous() const {
  if (!contiguous()) {
    refuse("{} is strided, where a contiguous view is needed", to_string(spec_));
  }
}

std::int64_t array_view::offset_of(std::span<const std::int64_t> index) const {
  const auto inside = [](std::int64_t position, std::int64_t length) {
    return position >= 0 && position < length;
  };
  if (!std::ranges::equal(index, shape(), inside)) {
    refuse("index ({}) is outside {}", fmt::join(index, ", "), to_string(spec_));
  }
  const extents steps = strides();
  std::int64_t offset = 0;
  for (std::size_t axis = 0; axis < index.size(); ++axis) {
    offset += index[axis] * steps[axis];
  }
  return offset;
}

array_view array_view::as_read_only() const {
  array_view view = *this;
  view.options_.read_only = true;
  return view;
}

array_view array_view::reshaped(extents new_shape) const {
  array_spec new_spec{type(), std::move(new_shape)};
  if (contiguous() ? new_spec.size() != size_ : without_ones(new_spec.shape) != without_ones(shape())) {
    refuse("cannot view {}{} as {}", contiguous() ? "" : "strided ", to_string(spec_), to_string(new_spec));
  }
  view_options options = options_;
  if (!contiguous()) {
    options.strides.clear();
    std::size_t axis = 0;
    for (const std::int64_t length : new_spec.shape) {
      while (length != 1 && shape()[axis] == 1) {
        ++axis;
      }
      options.strides.push_back(length == 1 ? 0 : options_.strides[axis++]);
    }
  }
  return {data_, std::move(new_spec), std::move(options)};
}

array_view array_view::with_rank(std::size_t rank) const {
  extents new_shape = shape();
  while (new_shape.size() > rank) {
    const auto one = std::ranges::find(new_shape, 1);
    if (one == new_shape.end()) {
      refuse("cannot view {} in {} dimensions", to_string(spec_), rank);
    }
    new_shape.erase(one);
  }
  new_shape.resize(rank, 1);
  return reshaped(std::move(new_shape));
}

void array_view::copy_to(const array_view& target) const {
  check_access(type(), false);
  target.check_access(target.type(), true);
  if (target.type() != type() || target.size() != size_) {
    refuse("cannot copy {} to {}", to_string(spec_), to_string(target.spec()));
  }
  if (size_ == 0) {
    return;
  }
  if (contiguous() && target.contiguous()) {
    std::memmove(target.data_, data_, size_bytes());
  } else if (overlap(*this, target)) {
    std::vector<std::uint64_t> scratch((size_bytes() + 7) / 8);
    const array_view between{scratch.data(), spec_};
    copy_to(between);
    between.copy_to(target);
  } else {
    copy_strided(*this, target);
  }
}

}  // namespace troupe
