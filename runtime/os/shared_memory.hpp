#pragma once

#include <troupe/runtime/os/descriptor.hpp>

#include <cstddef>
#include <span>

namespace troupe {

/// Anonymous shared memory of a fixed size. It has no name, so nothing is left behind, and the size of
/// /dev/shm does not limit it.
[[nodiscard]] descriptor make_memory_file(std::size_t bytes);

[[nodiscard]] std::size_t page_size();

/// The whole pages that `bytes` touch.
[[nodiscard]] std::span<const std::byte> pages_of(std::span<const std::byte> bytes);

/// All of a file, mapped shared. It outlives the descriptor.
class mapping {
public:
  explicit mapping(const descriptor& file, bool writable = true);
  ~mapping();

  mapping(const mapping&) = delete;
  mapping& operator=(const mapping&) = delete;

  [[nodiscard]] std::span<std::byte> bytes() const noexcept { return bytes_; }

private:
  std::span<std::byte> bytes_;
};

}  // namespace troupe
