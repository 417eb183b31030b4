#include <troupe/runtime/os/shared_memory.hpp>

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <cstdint>

namespace troupe {

descriptor make_memory_file(std::size_t bytes) {
  descriptor file{checked(memfd_create("troupe", MFD_CLOEXEC | MFD_ALLOW_SEALING), "making shared memory")};
  checked(ftruncate(file.get(), static_cast<off_t>(bytes)), "sizing shared memory");
  // Shrinking it would turn another process's accesses into SIGBUS.
  checked(fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK), "sealing shared memory");
  return file;
}

std::size_t page_size() {
  static const auto bytes = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  return bytes;
}

std::span<const std::byte> pages_of(std::span<const std::byte> bytes) {
  const std::size_t page = page_size();
  const std::size_t before = reinterpret_cast<std::uintptr_t>(bytes.data()) & (page - 1);
  return {bytes.data() - before, (before + bytes.size() + page - 1) & ~(page - 1)};
}

mapping::mapping(const descriptor& file, bool writable) {
  struct stat status{};
  checked(fstat(file.get(), &status), "measuring shared memory");
  const auto size = static_cast<std::size_t>(status.st_size);
  void* start = mmap(nullptr, size, writable ? PROT_READ | PROT_WRITE : PROT_READ, MAP_SHARED, file.get(), 0);
  if (start == MAP_FAILED) {
    throw system_failure(fmt::format("mapping {} bytes of shared memory", size));
  }
  bytes_ = {static_cast<std::byte*>(start), size};
}

mapping::~mapping() {
  munmap(bytes_.data(), bytes_.size());
}

}  // namespace troupe
