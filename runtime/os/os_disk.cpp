#include <troupe/runtime/os/descriptor.hpp>
#include <troupe/runtime/os/os_disk.hpp>

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <cstdio>
#include <deque>
#include <future>
#include <mutex>
#include <random>
#include <set>

namespace troupe {
namespace {

using std::filesystem::path;

constexpr std::size_t write_behind_bytes = std::size_t{32} << 20;

descriptor open_file(const path& file, int flags) {
  return descriptor{checked(::open(file.c_str(), flags | O_CLOEXEC, 0666), file.string())};
}

path folder_of(const path& file) {
  return file.has_parent_path() ? file.parent_path() : ".";
}

void make_folder_of(const path& file) {
  std::error_code ignored;  // Opening the file gives the better message.
  std::filesystem::create_directories(folder_of(file), ignored);
}

void write_to(const descriptor& opened, const path& file, std::span<const std::byte> contents) {
  while (!contents.empty()) {
    contents =
        contents.subspan(checked(::write(opened.get(), contents.data(), contents.size()), file.string()));
  }
}

void write_all(const path& file, int flags, std::span<const std::byte> contents) {
  descriptor opened = open_file(file, O_WRONLY | flags);
  write_to(opened, file, contents);
  opened.close(file.string());
}

void sync_entry(const path& entry) {
  checked(fsync(open_file(entry, O_RDONLY).get()), entry.string());
}

/// A POSIX lock works over NFS and is not inherited by a forked child, which might outlive its job. But it
/// belongs to the whole process, so the process has to know which it holds.
struct process_locks {
  std::mutex mutex;
  std::set<std::pair<dev_t, ino_t>> files;
};

}  // namespace

path os_disk::resolve(const path& file) {
  std::error_code failure;
  path whole = std::filesystem::absolute(file, failure);
  if (failure) {
    throw system_failure(file.string(), failure.value());
  }
  return whole;
}

bool os_disk::exists(const path& file) {
  return access(file.c_str(), F_OK) == 0;
}

std::int64_t os_disk::size(const path& file) {
  struct stat status{};
  checked(stat(file.c_str(), &status), file.string());
  return status.st_size;
}

void os_disk::read(const path& file, std::int64_t offset, std::span<std::byte> target) {
  read_from(open_file(file, O_RDONLY), file, offset, target);
}

void os_disk::read_from(const descriptor& opened, const path& file, std::int64_t offset,
                        std::span<std::byte> target) {
  while (!target.empty()) {
    const ssize_t count = checked(pread(opened.get(), target.data(), target.size(), offset), file.string());
    if (count == 0) {
      refuse("{}: the file ends before byte {}", file.string(), offset + std::ssize(target));
    }
    target = target.subspan(count);
    offset += count;
  }
}

void os_disk::read_at_once(std::span<const std::function<void()>> jobs) {
  constexpr std::size_t most_at_once = 8;
  std::deque<std::future<void>> running;  // Each waits for its thread, also when an error drops it.
  for (const std::function<void()>& job : jobs) {
    if (running.size() == most_at_once) {
      running.front().get();
      running.pop_front();
    }
    running.push_back(std::async(std::cref(job)));
  }
  std::ranges::for_each(running, &std::future<void>::get);
}

void os_disk::write(const path& file, std::span<const std::byte> contents) {
  make_folder_of(file);
  write_all(file, O_CREAT | O_TRUNC, contents);
}

void os_disk::append(const path& file, std::span<const std::byte> contents) {
  write_all(file, O_APPEND, contents);
}

void os_disk::sync(const path& file) {
  sync_entry(file);
  sync_entry(folder_of(file));
}

void os_disk::write_synced(const path& file, const std::function<void(const sink&)>& produce) {
  make_folder_of(file);
  descriptor opened = open_file(file, O_WRONLY | O_CREAT | O_TRUNC);
  std::size_t unsent = 0;
  produce([&](std::span<const std::byte> piece) {
    write_to(opened, file, piece);
    // This starts the disk's work, and frees the pages that it has taken, so a large file neither pushes the
    // user's data out of the cache nor needs as much memory again. It waits for nothing, so `fsync` still
    // gets any error.
    if (unsent += piece.size(); unsent >= write_behind_bytes) {
      posix_fadvise(opened.get(), 0, 0, POSIX_FADV_DONTNEED);
      unsent = 0;
    }
  });
  checked(fsync(opened.get()), file.string());
  opened.close(file.string());
  sync_entry(folder_of(file));
}

bool os_disk::create(const path& file, std::span<const std::byte> contents) {
  std::random_device random;
  const path draft = fmt::format("{}.{:08x}{:08x}", file.string(), random(), random());
  const std::unique_ptr<const path, void (*)(const path*)> removed{
      &draft, [](const path* own) { unlink(own->c_str()); }};
  write(draft, contents);
  if (link(draft.c_str(), file.c_str()) == 0) {
    return true;
  }
  const int cause = errno;
  // If NFS has lost the server's answer and asked again, it reports a failure for a link that it has made.
  struct stat status{};
  checked(stat(draft.c_str(), &status), draft.string());
  if (status.st_nlink == 1 && cause != EEXIST) {
    throw system_failure(file.string(), cause);
  }
  return status.st_nlink > 1;
}

void os_disk::duplicate(const path& from, const path& to) {
  if (link(from.c_str(), to.c_str()) < 0) {
    remove(to);  // NFS may have made it after all, and the copy would then overwrite its source.
    disk::duplicate(from, to);
  }
}

void os_disk::rename(const path& from, const path& to) {
  checked(std::rename(from.c_str(), to.c_str()),
          fmt::format("renaming {} to {}", from.string(), to.string()));
}

void os_disk::remove(const path& file) {
  std::error_code failure;
  std::filesystem::remove_all(file, failure);
  if (failure) {
    throw system_failure(file.string(), failure.value());
  }
}

std::vector<std::string> os_disk::list(const path& folder) {
  std::error_code failure;
  std::vector<std::string> names;
  for (std::filesystem::directory_iterator entry{folder, failure}; !failure && entry != end(entry);
       entry.increment(failure)) {
    names.push_back(entry->path().filename());
  }
  if (failure && failure.value() != ENOENT) {
    throw system_failure(folder.string(), failure.value());
  }
  std::ranges::sort(names);
  return names;
}

std::shared_ptr<void> os_disk::lock(const path& file) {
  static const auto held = std::make_shared<process_locks>();
  const std::lock_guard guard{held->mutex};
  struct stat status{};
  // Before opening it: closing any descriptor of the file would end the lock.
  if (stat(file.c_str(), &status) == 0 && held->files.contains({status.st_dev, status.st_ino})) {
    return nullptr;
  }
  make_folder_of(file);
  descriptor opened = open_file(file, O_RDWR | O_CREAT);
  if (const flock whole{.l_type = F_WRLCK}; fcntl(opened.get(), F_SETLK, &whole) < 0) {
    if (errno == EAGAIN || errno == EACCES) {
      return nullptr;
    }
    throw system_failure("locking " + file.string());
  }
  checked(fstat(opened.get(), &status), file.string());
  const auto entry = held->files.emplace(status.st_dev, status.st_ino).first;
  return {new descriptor{std::move(opened)}, [locks = held, entry](const descriptor* locked) {
            const std::lock_guard unlocking{locks->mutex};
            delete locked;
            locks->files.erase(entry);
          }};
}

}  // namespace troupe
