#pragma once

#include <troupe/messages/array.hpp>
#include <troupe/runtime/os/descriptor.hpp>

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <span>

namespace troupe {

/// Anonymous shared memory of a fixed size. It has no name, so nothing is left behind, and the size of
/// /dev/shm does not limit it.
[[nodiscard]] descriptor make_memory_file(std::size_t bytes);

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

/// Memory of this process that peers on its host can map.
struct segment {
  segment(std::uint64_t number, std::size_t bytes)
      : id{number}, file{make_memory_file(bytes)}, memory{file} {}

  /// Gives the pages back at once, though peers may still have them mapped.
  ~segment();

  /// Puts private zeros in place of the pages that `bytes` touch, so that a frozen peer's late store goes
  /// nowhere. The segment is not lent again.
  void retire(std::span<const std::byte> bytes) const;

  mutable std::uint64_t id;  ///< `segment_table::renew` changes both.
  mutable descriptor file;
  mapping memory;
  mutable bool retired = false;
};

/// The segments of one node.
class segment_table {
public:
  /// Zeros, in a segment of their own that lives as long as the array.
  [[nodiscard]] array allocate(array_spec spec);

  /// A segment of zeros, which lives as long as the pointer.
  [[nodiscard]] std::shared_ptr<const segment> add(std::size_t bytes);

  /// Puts a new segment of zeros at the address of the one that holds `bytes`, if one does. Peers keep the
  /// old one, so a frozen one's late store goes nowhere.
  void renew(std::span<const std::byte> bytes);

  /// The segment that holds all of `bytes`, unless it is retired, or null.
  [[nodiscard]] std::shared_ptr<const segment> find(std::span<const std::byte> bytes) const;

private:
  std::map<const std::byte*, std::weak_ptr<const segment>> by_start_;
  std::uint64_t allocated_ = 0;
};

}  // namespace troupe
