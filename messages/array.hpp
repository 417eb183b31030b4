#pragma once

#include <troupe/messages/array_view.hpp>

#include <cstddef>
#include <memory>
#include <span>
#include <utility>
#include <vector>

namespace troupe {

/// A contiguous array that owns its memory; copies share it. This is what messages carry.
///
/// An array is filled by its maker and then sent, which freezes it: from then on nobody writes to it, so a
/// receiver may keep it for as long as it likes.
class array {
public:
  /// An empty list of float32.
  array() = default;

  /// Takes over the memory of `values`.
  template <element T>
  array(std::vector<T>&& values) {
    auto kept = std::make_shared<std::vector<T>>(std::move(values));
    *this = adopt(*kept, kept);
  }

  /// Uninitialised memory, aligned to 64 bytes.
  [[nodiscard]] static array allocate(array_spec spec);
  [[nodiscard]] static array zeros(array_spec spec);
  [[nodiscard]] static array copy_of(const array_view& source);

  /// The memory of a contiguous view, which stays valid for as long as `owner` lives.
  [[nodiscard]] static array adopt(array_view memory, std::shared_ptr<const void> owner);

  [[nodiscard]] const array_spec& spec() const noexcept { return view_.spec(); }
  [[nodiscard]] element_type type() const noexcept { return view_.type(); }
  [[nodiscard]] const extents& shape() const noexcept { return view_.shape(); }
  [[nodiscard]] std::int64_t size() const noexcept { return view_.size(); }

  [[nodiscard]] std::span<const std::byte> bytes() const noexcept {
    return {view_.data(), static_cast<std::size_t>(view_.size_bytes())};
  }

  template <element T>
  [[nodiscard]] std::span<const T> values() const {
    return view_.values<const T>();
  }

  /// A read-only view.
  operator array_view() const { return view_.as_read_only(); }

  /// A view to fill the array through. Throws once the array is frozen.
  [[nodiscard]] const array_view& writable() const;

  /// `count` elements from position `first`, as a list that shares this memory.
  [[nodiscard]] array part(std::int64_t first, std::int64_t count) const;
  [[nodiscard]] array reshaped(extents shape) const;

private:
  friend struct array_sharing;
  struct storage;

  array_view view_;
  std::shared_ptr<storage> storage_;
  bool lent_ = false;
};

}  // namespace troupe
