#pragma once

#include <troupe/runtime/disk.hpp>
#include <troupe/runtime/testing/world.hpp>

#include <map>
#include <memory>
#include <vector>

namespace troupe::testing {

/// The files of a simulation, which all its processes share.
class file_store {
public:
  explicit file_store(world& home) : world_{home} {}

  /// Cuts short, at a random length, each file that `writer` has written and nobody has synced.
  void tear(const disk& writer);

private:
  friend class virtual_disk;

  struct file {
    std::vector<std::byte> contents;
    const disk* unsynced_by;
  };

  world& world_;
  std::map<std::filesystem::path, file> files_;
};

/// One process's access to those files.
class virtual_disk final : public disk {
public:
  /// `before_access` may take time, and may throw.
  explicit virtual_disk(
      file_store& store, std::function<void()> before_access = [] {})
      : store_{store}, before_access_{std::move(before_access)} {}

  /// The next `count` writes store only a part, and throw.
  void fail_writes(int count) { failing_writes_ += count; }

  [[nodiscard]] bool exists(const std::filesystem::path& file) override;
  [[nodiscard]] std::int64_t size(const std::filesystem::path& file) override;
  void read(const std::filesystem::path& file, std::int64_t offset, std::span<std::byte> target) override;
  void write(const std::filesystem::path& file, std::span<const std::byte> contents) override;
  void sync(const std::filesystem::path& file) override;
  void rename(const std::filesystem::path& from, const std::filesystem::path& to) override;
  void remove(const std::filesystem::path& file) override;

private:
  file_store::file& open(const std::filesystem::path& file);

  file_store& store_;
  std::function<void()> before_access_;
  int failing_writes_ = 0;
};

}  // namespace troupe::testing
