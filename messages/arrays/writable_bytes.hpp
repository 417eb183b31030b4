#pragma once

#include <troupe/messages/array_view.hpp>

#include <span>

namespace troupe {

/// Of a contiguous view, on any device. Throws if it is read-only.
[[nodiscard]] inline std::span<std::byte> writable_bytes(const array_view& view) {
  return {view.writable_data(), static_cast<std::size_t>(view.size_bytes())};
}

}  // namespace troupe
