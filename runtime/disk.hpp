#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <vector>

namespace troupe {

/// Files as a node sees them: the real ones, or a simulation's. The calls block, so an actor offloads them.
/// Each throws `troupe::error`, with the path in its text.
class disk {
public:
  virtual ~disk() = default;

  [[nodiscard]] virtual bool exists(const std::filesystem::path& file) = 0;
  [[nodiscard]] virtual std::int64_t size(const std::filesystem::path& file) = 0;

  /// Fills all of `target` from `offset` on.
  virtual void read(const std::filesystem::path& file, std::int64_t offset, std::span<std::byte> target) = 0;

  /// Replaces the file's contents, making its folder if need be. A crash may tear the file until `sync`.
  virtual void write(const std::filesystem::path& file, std::span<const std::byte> contents) = 0;

  /// Makes the file's contents and its name survive a crash.
  virtual void sync(const std::filesystem::path& file) = 0;

  /// Replaces `to` at a stroke.
  virtual void rename(const std::filesystem::path& from, const std::filesystem::path& to) = 0;

  /// Does nothing if there is no such file.
  virtual void remove(const std::filesystem::path& file) = 0;

  [[nodiscard]] std::vector<std::byte> read_all(const std::filesystem::path& file) {
    std::vector<std::byte> contents(static_cast<std::size_t>(size(file)));
    read(file, 0, contents);
    return contents;
  }
};

}  // namespace troupe
