#include <troupe/messages/fail.hpp>
#include <troupe/runtime/testing/virtual_disk.hpp>

#include <algorithm>

namespace troupe::testing {

namespace fs = std::filesystem;

void file_store::tear(const disk& writer) {
  for (auto& [path, held] : files_) {
    if (held.unsynced_by == &writer) {
      held.contents.resize(world_.random_below(held.contents.size() + 1));
      held.unsynced_by = nullptr;
    }
  }
}

file_store::file& virtual_disk::open(const fs::path& file) {
  before_access_();
  const auto found = store_.files_.find(file.lexically_normal());
  if (found == store_.files_.end()) {
    throw system_failure(file.string(), ENOENT);
  }
  return found->second;
}

bool virtual_disk::exists(const fs::path& file) {
  before_access_();
  return store_.files_.contains(file.lexically_normal());
}

std::int64_t virtual_disk::size(const fs::path& file) {
  return std::ssize(open(file).contents);
}

void virtual_disk::read(const fs::path& file, std::int64_t offset, std::span<std::byte> target) {
  const std::vector<std::byte>& contents = open(file).contents;
  if (offset < 0 || std::ssize(target) > std::ssize(contents) - offset) {
    refuse("{}: it ends before byte {}", file.string(), offset + std::ssize(target));
  }
  std::copy_n(contents.begin() + offset, target.size(), target.begin());
}

void virtual_disk::write(const fs::path& file, std::span<const std::byte> contents) {
  before_access_();
  const bool fails = failing_writes_ > 0;
  if (fails) {
    --failing_writes_;
    contents = contents.first(store_.world_.random_below(std::max<std::size_t>(contents.size(), 1)));
  }
  store_.files_[file.lexically_normal()] = {{contents.begin(), contents.end()}, this};
  if (fails) {
    throw system_failure(file.string(), ENOSPC);
  }
}

void virtual_disk::sync(const fs::path& file) {
  open(file).unsynced_by = nullptr;
}

void virtual_disk::rename(const fs::path& from, const fs::path& to) {
  file_store::file moved = std::move(open(from));
  store_.files_.erase(from.lexically_normal());
  store_.files_[to.lexically_normal()] = std::move(moved);
}

void virtual_disk::remove(const fs::path& file) {
  before_access_();
  store_.files_.erase(file.lexically_normal());
}

}  // namespace troupe::testing
