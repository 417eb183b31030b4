#include <troupe/runtime/os/fork_copy.hpp>
#include <troupe/runtime/os/segment.hpp>

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <mutex>
#include <set>

namespace troupe {
namespace {

/// The segments of the process that a forked child gets copies of.
struct inherited_segments {
  std::mutex mutex;  // Held across a fork, and while a segment changes its pages.
  std::set<segment*> all;
};

inherited_segments& inherited() {
  static auto* const list = new inherited_segments;  // A thread may fork while the process exits.
  return *list;
}

void map_over(std::span<std::byte> pages, int sharing, const descriptor& file, std::size_t offset) {
  if (mmap(pages.data(), pages.size(), PROT_READ | PROT_WRITE, MAP_FIXED | MAP_NORESERVE | sharing,
           file.get(), static_cast<off_t>(offset)) == MAP_FAILED) {
    throw system_failure("taking back shared memory from a process that may still use it");
  }
}

}  // namespace

segment::segment(std::uint64_t id, std::size_t bytes, on_fork inheritance)
    : id_{id}, file_{make_memory_file(bytes)}, memory_{file_} {
  static const int refusal = pthread_atfork(before_fork, [] { inherited().mutex.unlock(); }, in_child);
  if (refusal != 0) {
    throw system_failure("making shared memory", refusal);
  }
  if (inheritance == on_fork::copy) {
    const std::lock_guard lock{inherited().mutex};
    inherited().all.insert(this);
  }
}

segment::~segment() {
  {
    const std::lock_guard lock{inherited().mutex};
    inherited().all.erase(this);
  }
  drop_fork_copy();
  if (!is_gift_ && !is_retired() && maker_ == getpid()) {
    fallocate(file_.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, std::ssize(bytes()));
  }
}

bool segment::holds(std::span<const std::byte> part) const noexcept {
  const std::span<const std::byte> all = bytes();
  return !std::less{}(part.data(), all.data()) &&
         !std::less{}(std::to_address(all.end()), std::to_address(part.end()));
}

std::shared_ptr<const mapping> segment::second_mapping() {
  second_ = second_ ? second_ : std::make_shared<const mapping>(file_, false);
  return second_;
}

void segment::recall(std::span<const std::byte> part) {
  const std::lock_guard lock{inherited().mutex};
  const std::size_t page = page_size();
  recalled_.resize(pages_of(bytes()).size() / page);
  const std::span touched = pages_of(part);
  auto next = recalled_.begin() + ((touched.data() - bytes().data()) / static_cast<std::ptrdiff_t>(page));
  const auto end = next + static_cast<std::ptrdiff_t>(touched.size() / page);
  // A page that is private already holds newer bytes than the file.
  while ((next = std::find(next, end, false)) != end) {
    const auto stop = std::find(next, end, true);
    const std::size_t offset = (next - recalled_.begin()) * page;
    const std::span pages{&bytes()[offset], (stop - next) * page};
    map_over(pages, MAP_PRIVATE, file_, offset);
    std::fill(next, stop, true);
    // A private page shows the borrower's stores until its first write, which here changes no value.
    for (std::size_t at = 0; at < pages.size(); at += page) {
      __atomic_fetch_or(reinterpret_cast<volatile unsigned char*>(&pages[at]), 0, __ATOMIC_RELAXED);
    }
  }
}

void segment::renew(std::uint64_t id) {
  descriptor fresh = make_memory_file(bytes().size());
  for (std::span rest = bytes(); !rest.empty();) {
    rest = rest.subspan(checked(::write(fresh.get(), rest.data(), rest.size()), "copying shared memory"));
  }
  const std::lock_guard lock{inherited().mutex};
  map_over(bytes(), MAP_SHARED, fresh, 0);
  file_ = std::move(fresh);
  id_ = id;
  second_.reset();
  recalled_.clear();
}

void segment::drop_fork_copy() {
  if (fork_copy_.load(std::memory_order_relaxed) != nullptr) {
    const std::lock_guard lock{inherited().mutex};
    munmap(fork_copy_.exchange(nullptr), bytes().size());
  }
}

/// It writes only the pages that have changed, so children share the others. The file's holes are zeros.
void segment::update_fork_copy() {
  if (fork_copy_ == nullptr) {
    fork_copy_ = allocate_fork_copy(bytes());
  }
  if (fork_copy_ == nullptr) {
    return;
  }
  auto* const copy = static_cast<std::byte*>(fork_copy_.load());
  const auto size = static_cast<off_t>(bytes().size());
  const auto page = static_cast<off_t>(page_size());
  for (off_t at = 0; at < size && (is_retired() || (at = lseek(file_.get(), at, SEEK_DATA)) >= 0);) {
    for (const off_t end = is_retired() ? size : lseek(file_.get(), at, SEEK_HOLE); at < end; at += page) {
      const auto count = static_cast<std::size_t>(std::min(page, size - at));
      if (std::memcmp(copy + at, &bytes()[at], count) != 0) {
        std::memcpy(copy + at, &bytes()[at], count);
      }
    }
  }
}

void segment::before_fork() {
  inherited().mutex.lock();
  std::ranges::for_each(inherited().all, &segment::update_fork_copy);
}

void segment::in_child() {
  for (segment* own : std::exchange(inherited().all, {})) {
    move_fork_copy(own->fork_copy_.exchange(nullptr), own->bytes());
    own->file_ = {};
  }
  inherited().mutex.unlock();
}

array segment_table::allocate(array_spec spec) {
  if (spec.size() == 0) {
    return array::zeros(std::move(spec));
  }
  const auto made = add(spec.size_bytes(), segment::on_fork::copy);
  return array::adopt({made->bytes().data(), std::move(spec)}, made);
}

std::shared_ptr<segment> segment_table::add(std::size_t bytes, segment::on_fork inheritance) {
  std::erase_if(by_start_, [](const auto& entry) { return entry.second.expired(); });
  auto made = std::make_shared<segment>(++last_id_, bytes, inheritance);
  by_start_.insert_or_assign(made->bytes().data(), made);
  return made;
}

std::shared_ptr<segment> segment_table::holder_of(std::span<const std::byte> bytes) const {
  const auto after = by_start_.upper_bound(bytes.data());
  auto found = after == by_start_.begin() ? nullptr : std::prev(after)->second.lock();
  return found && found->holds(bytes) ? found : nullptr;
}

std::shared_ptr<segment> segment_table::find(std::span<const std::byte> bytes) const {
  auto found = holder_of(bytes);
  if (!found || found->is_retired()) {
    return nullptr;
  }
  found->drop_fork_copy();  // It is about to be lent, and so the program has gone on.
  return found;
}

bool segment_table::is_retired(std::span<const std::byte> bytes) const {
  const auto found = holder_of(bytes);
  return found && found->is_retired();
}

void segment_table::renew(std::span<const std::byte> bytes) {
  if (const auto found = holder_of(bytes); found && found->bytes().size() == bytes.size()) {
    found->renew(++last_id_);
  }
}

}  // namespace troupe
