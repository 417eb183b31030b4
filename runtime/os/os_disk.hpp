#pragma once

#include <troupe/runtime/disk.hpp>
#include <troupe/runtime/os/descriptor.hpp>

namespace troupe {

/// The machine's own files.
class os_disk : public disk {
public:
  [[nodiscard]] std::filesystem::path resolve(const std::filesystem::path& file) override;
  [[nodiscard]] bool exists(const std::filesystem::path& file) override;
  [[nodiscard]] std::int64_t size(const std::filesystem::path& file) override;
  void read(const std::filesystem::path& file, std::int64_t offset, std::span<std::byte> target) override;
  void write(const std::filesystem::path& file, std::span<const std::byte> contents) override;
  void append(const std::filesystem::path& file, std::span<const std::byte> contents) override;
  void sync(const std::filesystem::path& file) override;
  void write_synced(const std::filesystem::path& file,
                    const std::function<void(const sink&)>& produce) override;
  [[nodiscard]] bool create(const std::filesystem::path& file, std::span<const std::byte> contents) override;
  void duplicate(const std::filesystem::path& from, const std::filesystem::path& to) override;
  void rename(const std::filesystem::path& from, const std::filesystem::path& to) override;
  void remove(const std::filesystem::path& file) override;
  [[nodiscard]] std::vector<std::string> list(const std::filesystem::path& folder) override;
  [[nodiscard]] std::shared_ptr<void> lock(const std::filesystem::path& file) override;
  void read_at_once(std::span<const std::function<void()>> jobs) override;

protected:
  static void read_from(const descriptor& opened, const std::filesystem::path& file, std::int64_t offset,
                        std::span<std::byte> target);
};

}  // namespace troupe
