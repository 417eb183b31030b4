#pragma once

#include <troupe/messages/element_type.hpp>

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <ranges>
#include <span>
#include <string>
#include <string_view>
#include <vector>

struct DLManagedTensor;

namespace troupe {

/// The length of each dimension. Empty for a single value.
using extents = std::vector<std::int64_t>;

/// The type and shape of an array, without its memory.
struct array_spec {
  element_type type = element_type::float32;
  extents shape;

  /// The number of elements. Throws if a length is negative or the bytes overflow 64 bits.
  [[nodiscard]] std::int64_t size() const;
  [[nodiscard]] std::int64_t size_bytes() const { return size() * size_of(type); }

  bool operator==(const array_spec&) const = default;
};

/// Such as "float32[4, 2]".
[[nodiscard]] std::string to_string(const array_spec& spec);

/// Where the elements of a view lie, beyond their first address.
struct view_options {
  extents strides;  ///< In bytes; zero and negative ones are allowed. Empty means C order.
  bool read_only = false;
  bool on_gpu = false;
  /// The CUDA stream that must finish before the memory is used: 1 is the legacy default stream, 2 the
  /// per-thread one, and any other value a `cudaStream_t`.
  std::optional<std::uint64_t> stream;
};

/// Memory that someone else owns, seen as an array. Every call of Troupe that takes data takes one of
/// these, and no way of making one copies the data.
class array_view {
public:
  /// An empty list of float32.
  array_view() = default;

  /// Throws on a null or misaligned pointer, misaligned strides, or sizes that overflow.
  array_view(void* data, array_spec spec, view_options options = {});

  /// A list over a vector, span, string or C array. It is read-only if the elements are const.
  template <std::ranges::contiguous_range Range>
    requires element<std::ranges::range_value_t<Range>>
  array_view(Range&& values)
      : array_view{const_cast<std::ranges::range_value_t<Range>*>(std::ranges::data(values)),
                   {element_type_of<std::ranges::range_value_t<Range>>, {std::ranges::ssize(values)}},
                   {.read_only = !std::ranges::output_range<Range, std::ranges::range_value_t<Range>>}} {}

  /// Reads NumPy's `__array_interface__` or CUDA's `__cuda_array_interface__`, version 2 or later, written
  /// as JSON. The text holds an address, so never take it from another process.
  [[nodiscard]] static array_view from_array_interface(std::string_view text);
  [[nodiscard]] static array_view from_cuda_array_interface(std::string_view text);

  /// The caller keeps `tensor`, and calls its deleter when the view is no longer used. On a GPU, `stream` is
  /// the one that its producer was told to order it on; DLPack's default is 1.
  [[nodiscard]] static array_view from_dlpack(const DLManagedTensor& tensor,
                                              std::optional<std::uint64_t> stream = 1);

  /// The view as array-interface JSON, version 3.
  [[nodiscard]] std::string to_array_interface() const;

  [[nodiscard]] const array_spec& spec() const noexcept { return spec_; }
  [[nodiscard]] element_type type() const noexcept { return spec_.type; }
  [[nodiscard]] const extents& shape() const noexcept { return spec_.shape; }
  [[nodiscard]] extents strides() const;
  [[nodiscard]] std::int64_t size() const noexcept { return size_; }
  [[nodiscard]] std::int64_t size_bytes() const noexcept { return size_ * size_of(type()); }
  [[nodiscard]] bool read_only() const noexcept { return options_.read_only; }
  [[nodiscard]] bool on_gpu() const noexcept { return options_.on_gpu; }
  [[nodiscard]] std::optional<std::uint64_t> stream() const noexcept { return options_.stream; }

  /// Whether the elements lie in C order with no gaps.
  [[nodiscard]] bool contiguous() const noexcept { return options_.strides.empty(); }

  /// The address of the first element.
  [[nodiscard]] const std::byte* data() const noexcept { return data_; }

  /// The same address. Throws if the view is read-only.
  [[nodiscard]] std::byte* writable_data() const;

  /// The elements of a contiguous view in host memory. `T` must match the type, and be const if the view is
  /// read-only.
  template <class T>
  [[nodiscard]] std::span<T> values() const {
    check_access(element_type_of<std::remove_const_t<T>>, !std::is_const_v<T>);
    check_contiguous();
    return {reinterpret_cast<T*>(data_), static_cast<std::size_t>(size_)};
  }

  /// One element of any view in host memory, with its index checked.
  template <class T>
  [[nodiscard]] T& at(std::initializer_list<std::int64_t> index) const {
    check_access(element_type_of<std::remove_const_t<T>>, !std::is_const_v<T>);
    return *reinterpret_cast<T*>(data_ + offset_of(index));
  }

  [[nodiscard]] array_view as_read_only() const;

  /// The same elements under another shape. A strided view can only gain or lose dimensions of length 1.
  [[nodiscard]] array_view reshaped(extents shape) const;

  /// The same elements in `rank` dimensions, by dropping or appending dimensions of length 1.
  [[nodiscard]] array_view with_rank(std::size_t rank) const;

  /// Copies the elements to `target`, which has the same type, and the same shape or (if one of the two is
  /// contiguous) the same size. Bytes between the target's elements stay as they are.
  void copy_to(const array_view& target) const;

private:
  void check_access(element_type wanted, bool writing) const;
  void check_contiguous() const;
  [[nodiscard]] std::int64_t offset_of(std::span<const std::int64_t> index) const;

  std::byte* data_ = nullptr;
  array_spec spec_{element_type::float32, {0}};
  std::int64_t size_ = 0;
  view_options options_;  // Its strides are empty exactly when the view is contiguous.
};

}  // namespace troupe
