#pragma once

#include <troupe/runtime/os/os_disk.hpp>

#include <fcntl.h>

#include <map>
#include <mutex>

namespace troupe::cli {

/// Opens all the files of a folder when it first reads one, and keeps them open. So a checkpoint stays
/// readable when a running job removes it. Threads may read at once, from one folder.
class holding_disk final : public os_disk {
public:
  [[nodiscard]] std::int64_t size(const std::filesystem::path& file) override {
    return checked(lseek(held(file).get(), 0, SEEK_END), file.string());
  }

  void read(const std::filesystem::path& file, std::int64_t offset, std::span<std::byte> target) override {
    read_from(held(file), file, offset, target);
  }

private:
  const descriptor& held(const std::filesystem::path& file) {
    const auto open_one = [](const std::filesystem::path& one) {
      return descriptor{open(one.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)};
    };
    const std::lock_guard lock{mutex_};
    if (file.parent_path() != folder_) {
      folder_ = file.parent_path();
      files_.clear();
      for (const std::string& name : list(folder_)) {
        files_.emplace(name, open_one(folder_ / name));
      }
    }
    descriptor& found = files_[file.filename()];
    if (!found) {
      found = open_one(file);
      checked(found.get(), file.string());
    }
    return found;
  }

  std::mutex mutex_;
  std::filesystem::path folder_;
  std::map<std::string, descriptor> files_;
};

}  // namespace troupe::cli
