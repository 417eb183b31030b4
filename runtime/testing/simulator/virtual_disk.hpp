#pragma once

#include <troupe/runtime/disk.hpp>
#include <troupe/runtime/testing/simulator/world.hpp>

#include <map>
#include <memory>
#include <vector>

namespace troupe::testing {

/// The files of a simulation, which all its processes share. A folder exists while it holds a file.
class file_store {
public:
  explicit file_store(world& home) : world_{home} {}

  /// Cuts short, at a random length, each file that `writer` has written and nobody has synced, and ends
  /// its locks.
  void tear(const disk& writer);

private:
  friend class virtual_disk;

  struct file {
    std::vector<std::byte> contents;
    const disk* unsynced_by;
  };

  struct held_lock {
    std::weak_ptr<void> token;
    const disk* holder;
  };

  /// The file of that name, or all that are in the folder.
  [[nodiscard]] std::vector<std::filesystem::path> files_at(const std::filesystem::path& place) const;

  world& world_;
  std::map<std::filesystem::path, held_lock> locks_;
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

  /// `list` and `exists` may then give an answer that is this old, until this process changes any name.
  void cache_names(duration age) { cache_age_ = age; }

  [[nodiscard]] bool exists(const std::filesystem::path& file) override;
  [[nodiscard]] std::int64_t size(const std::filesystem::path& file) override;
  void read(const std::filesystem::path& file, std::int64_t offset, std::span<std::byte> target) override;
  void write(const std::filesystem::path& file, std::span<const std::byte> contents) override;
  void append(const std::filesystem::path& file, std::span<const std::byte> contents) override;
  void sync(const std::filesystem::path& file) override;
  [[nodiscard]] bool create(const std::filesystem::path& file, std::span<const std::byte> contents) override;
  void rename(const std::filesystem::path& from, const std::filesystem::path& to) override;
  void remove(const std::filesystem::path& file) override;
  [[nodiscard]] std::vector<std::string> list(const std::filesystem::path& folder) override;
  [[nodiscard]] std::shared_ptr<void> lock(const std::filesystem::path& file) override;

private:
  /// The files at that place, as far as this process knows.
  [[nodiscard]] const std::vector<std::filesystem::path>& seen_at(const std::filesystem::path& place);
  void before_change();
  void demand(const std::filesystem::path& file);
  file_store::file& open(const std::filesystem::path& file);
  void store(file_store::file& target, const std::filesystem::path& file,
             std::span<const std::byte> contents);

  file_store& store_;
  std::function<void()> before_access_;
  int failing_writes_ = 0;
  duration cache_age_{};
  std::map<std::filesystem::path, std::pair<time_point, std::vector<std::filesystem::path>>> cache_;
};

}  // namespace troupe::testing
