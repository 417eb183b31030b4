#include <troupe/runtime/os/descriptor.hpp>
#include <troupe/runtime/os/os_disk.hpp>

#include <fcntl.h>
#include <sys/stat.h>

#include <cstdio>

namespace troupe {
namespace {

using std::filesystem::path;

descriptor open_file(const path& file, int flags) {
  return descriptor{checked(::open(file.c_str(), flags | O_CLOEXEC, 0666), file.string())};
}

path folder_of(const path& file) {
  return file.has_parent_path() ? file.parent_path() : ".";
}

}  // namespace

bool os_disk::exists(const path& file) {
  return access(file.c_str(), F_OK) == 0;
}

std::int64_t os_disk::size(const path& file) {
  struct stat status{};
  checked(stat(file.c_str(), &status), file.string());
  return status.st_size;
}

void os_disk::read(const path& file, std::int64_t offset, std::span<std::byte> target) {
  const descriptor opened = open_file(file, O_RDONLY);
  while (!target.empty()) {
    const ssize_t count = checked(pread(opened.get(), target.data(), target.size(), offset), file.string());
    if (count == 0) {
      refuse("{}: the file ends before byte {}", file.string(), offset + std::ssize(target));
    }
    target = target.subspan(count);
    offset += count;
  }
}

void os_disk::write(const path& file, std::span<const std::byte> contents) {
  std::error_code ignored;  // Opening the file gives the better message.
  std::filesystem::create_directories(folder_of(file), ignored);
  const descriptor opened = open_file(file, O_WRONLY | O_CREAT | O_TRUNC);
  while (!contents.empty()) {
    contents =
        contents.subspan(checked(::write(opened.get(), contents.data(), contents.size()), file.string()));
  }
}

void os_disk::sync(const path& file) {
  for (const path& entry : {file, folder_of(file)}) {
    checked(fsync(open_file(entry, O_RDONLY).get()), entry.string());
  }
}

void os_disk::rename(const path& from, const path& to) {
  checked(std::rename(from.c_str(), to.c_str()),
          fmt::format("renaming {} to {}", from.string(), to.string()));
}

void os_disk::remove(const path& file) {
  if (unlink(file.c_str()) < 0 && errno != ENOENT) {
    throw system_failure(file.string());
  }
}

}  // namespace troupe
