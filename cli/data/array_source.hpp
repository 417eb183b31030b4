#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace troupe::cli {

/// A file, or a member of an NPZ archive.
struct array_location {
  std::filesystem::path file;
  std::string member;

  [[nodiscard]] std::string text() const {
    return member.empty() ? file.string() : file.string() + "/" + member;
  }

  /// Without the folder.
  [[nodiscard]] std::string name() const { return array_location{file.filename(), member}.text(); }
};

/// The bytes at a location, unpacked. Errors give the cause, and leave the name to the caller.
class array_source {
public:
  [[nodiscard]] static std::unique_ptr<array_source> open(const array_location& where);

  virtual ~array_source() = default;

  /// Fewer than asked for only at the end, where a checksum is checked.
  virtual std::size_t read(std::span<std::byte> target) = 0;

  /// Whether it is too small to unpack to that many bytes. It needs a read first.
  [[nodiscard]] virtual bool is_too_small_for(std::int64_t bytes) const = 0;
};

[[nodiscard]] std::vector<std::string> list_members(const std::filesystem::path& archive);

}  // namespace troupe::cli
