#include <troupe/runtime/os/shared_memory.hpp>

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

namespace troupe {

descriptor make_memory_file(std::size_t bytes) {
  descriptor file{checked(memfd_create("troupe", MFD_CLOEXEC | MFD_ALLOW_SEALING), "making shared memory")};
  checked(ftruncate(file.get(), static_cast<off_t>(bytes)), "sizing shared memory");
  // Shrinking it would turn another process's accesses into SIGBUS.
  checked(fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK), "sealing shared memory");
  return file;
}

std::span<const std::byte> pages_of(std::span<const std::byte> bytes) {
  static const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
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

segment::~segment() {
  fallocate(file.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, std::ssize(memory.bytes()));
}

void segment::retire(std::span<const std::byte> bytes) const {
  retired = true;
  const std::span pages = pages_of(bytes);
  if (mmap(const_cast<std::byte*>(pages.data()), pages.size(), PROT_READ | PROT_WRITE,
           MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) == MAP_FAILED) {
    throw system_failure("taking back shared memory from the other ranks, which may still write to it");
  }
}

array segment_table::allocate(array_spec spec) {
  if (spec.size() == 0) {
    return array::zeros(std::move(spec));
  }
  const auto made = add(spec.size_bytes());
  return array::adopt({made->memory.bytes().data(), std::move(spec)}, made);
}

std::shared_ptr<const segment> segment_table::add(std::size_t bytes) {
  std::erase_if(by_start_, [](const auto& entry) { return entry.second.expired(); });
  auto made = std::make_shared<const segment>(++allocated_, bytes);
  by_start_.insert_or_assign(made->memory.bytes().data(), made);
  return made;
}

void segment_table::renew(std::span<const std::byte> bytes) {
  const std::shared_ptr<const segment> held = bytes.empty() ? nullptr : find(bytes);
  if (!held) {
    return;
  }
  const std::span all = held->memory.bytes();
  descriptor fresh = make_memory_file(all.size());
  if (mmap(all.data(), all.size(), PROT_READ | PROT_WRITE, MAP_FIXED | MAP_SHARED, fresh.get(), 0) ==
      MAP_FAILED) {
    throw system_failure("taking back shared memory from a lost process, which may still write to it");
  }
  fallocate(held->file.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, std::ssize(all));
  held->file = std::move(fresh);
  held->id = ++allocated_;
}

std::shared_ptr<const segment> segment_table::find(std::span<const std::byte> bytes) const {
  const auto after = by_start_.upper_bound(bytes.data());
  if (after == by_start_.begin()) {
    return nullptr;
  }
  auto found = std::prev(after)->second.lock();
  const bool inside = found && !found->retired &&
                      !std::less{}(std::to_address(std::span<const std::byte>{found->memory.bytes()}.end()),
                                   std::to_address(bytes.end()));
  return inside ? found : nullptr;
}

}  // namespace troupe
