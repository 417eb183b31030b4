#include <troupe/messages/text/fail.hpp>
#include <troupe/runtime/testing/simulator/virtual_disk.hpp>

#include <algorithm>
#include <set>

namespace troupe::testing {

namespace fs = std::filesystem;

std::vector<fs::path> file_store::files_at(const fs::path& place) const {
  const fs::path start = (place / "").lexically_normal().parent_path();
  std::vector<fs::path> found;
  for (auto entry = files_.lower_bound(start);
       entry != files_.end() && std::ranges::mismatch(start, entry->first).in1 == start.end(); ++entry) {
    found.push_back(entry->first);
  }
  return found;
}

void file_store::tear(const disk& writer) {
  std::erase_if(locks_, [&](const auto& entry) { return entry.second.holder == &writer; });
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

const std::vector<fs::path>& virtual_disk::seen_at(const fs::path& place) {
  before_access_();
  auto& [stale_at, found] = cache_[place];
  if (store_.world_.now() >= stale_at) {
    found = store_.files_at(place);
    stale_at = store_.world_.now() + cache_age_;
  }
  return found;
}

void virtual_disk::before_change() {
  before_access_();
  cache_.clear();
}

void virtual_disk::demand(const fs::path& file) {
  if (store_.files_at(file).empty()) {
    throw system_failure(file.string(), ENOENT);
  }
}

bool virtual_disk::exists(const fs::path& file) {
  const std::vector<fs::path>& found = seen_at(file);
  return file.filename() == "." ? !found.empty() && found.front() != file.parent_path().lexically_normal()
                                : !found.empty();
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
  before_change();
  store(store_.files_[file.lexically_normal()] = {}, file, contents);
}

bool virtual_disk::create(const fs::path& file, std::span<const std::byte> contents) {
  before_change();
  return store_.files_
      .try_emplace(file.lexically_normal(), std::vector(contents.begin(), contents.end()), nullptr)
      .second;
}

void virtual_disk::append(const fs::path& file, std::span<const std::byte> contents) {
  store(open(file), file, contents);
}

void virtual_disk::store(file_store::file& target, const fs::path& file,
                         std::span<const std::byte> contents) {
  const bool fails = failing_writes_ > 0;
  if (fails) {
    --failing_writes_;
    contents = contents.first(store_.world_.random_below(std::max<std::size_t>(contents.size(), 1)));
  }
  target.contents.insert(target.contents.end(), contents.begin(), contents.end());
  target.unsynced_by = this;
  if (fails) {
    throw system_failure(file.string(), ENOSPC);
  }
}

void virtual_disk::sync(const fs::path& file) {
  before_access_();
  demand(file);
  if (const auto found = store_.files_.find(file.lexically_normal()); found != store_.files_.end()) {
    found->second.unsynced_by = nullptr;
  }
}

void virtual_disk::rename(const fs::path& from, const fs::path& to) {
  before_change();
  demand(from);
  if (to.has_parent_path()) {
    demand(to.parent_path());
  }
  if (!store_.files_.contains(to.lexically_normal()) && !store_.files_at(to).empty()) {
    throw system_failure(to.string(), ENOTEMPTY);
  }
  for (const fs::path& file : store_.files_at(from)) {
    const fs::path inner = file.lexically_relative(from.lexically_normal());
    file_store::file moved = std::move(store_.files_.extract(file).mapped());
    store_.files_[(inner == "." ? to : to / inner).lexically_normal()] = std::move(moved);
  }
}

void virtual_disk::remove(const fs::path& file) {
  before_change();
  for (const fs::path& inner : store_.files_at(file)) {
    store_.files_.erase(inner);
    store_.locks_.erase(inner);
    before_change();  // A crash may leave a part of a folder.
  }
}

std::vector<std::string> virtual_disk::list(const fs::path& folder) {
  std::set<std::string> names;
  for (const fs::path& file : seen_at(folder)) {
    names.insert(*file.lexically_relative(folder.lexically_normal()).begin());
  }
  return {names.begin(), names.end()};
}

std::shared_ptr<void> virtual_disk::lock(const fs::path& file) {
  before_access_();
  file_store::held_lock& entry = store_.locks_[file.lexically_normal()];
  if (!entry.token.expired()) {
    return nullptr;
  }
  store_.files_.try_emplace(file.lexically_normal());
  const auto token = std::make_shared<int>();
  entry = {token, this};
  return token;
}

}  // namespace troupe::testing
