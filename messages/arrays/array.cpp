#include <troupe/messages/array.hpp>
#include <troupe/messages/arrays/array_sharing.hpp>
#include <troupe/messages/arrays/huge_pages.hpp>
#include <troupe/messages/text/fail.hpp>

#include <algorithm>
#include <atomic>
#include <cstdlib>

namespace troupe {

struct array::storage {
  std::shared_ptr<const void> owner;
  std::atomic<bool> frozen = false;
};

array array::allocate(array_spec spec) {
  // A large array starts at a huge page, and asks for them, which saves faults and misses of the TLB.
  const std::size_t alignment = std::cmp_less(spec.size_bytes(), 2 * huge_page) ? 64 : huge_page;
  // Each is shifted by another amount, or the arrays of one loop would compete for the same sets of the
  // caches.
  static std::atomic<std::size_t> large_arrays = 0;
  const std::size_t shift = alignment == huge_page ? (large_arrays++ % 16) * (8192 + 768) : 0;
  // malloc keeps small blocks in a cache per thread, which aligned_alloc bypasses.
  std::size_t space = static_cast<std::size_t>(spec.size_bytes()) + alignment + shift;
  void* start = std::malloc(space);
  if (start == nullptr) {
    fail(errc::out_of_memory, "out of memory for {}", to_string(spec));
  }
  std::shared_ptr<const void> owner{start, std::free};
  std::align(alignment, space - alignment, start, space);
  prefer_huge_pages(start, spec.size_bytes() + shift);
  return adopt({static_cast<std::byte*>(start) + shift, std::move(spec)}, std::move(owner));
}

array array::zeros(array_spec spec) {
  array made = allocate(std::move(spec));
  std::fill_n(made.view_.writable_data(), made.view_.size_bytes(), std::byte{});
  return made;
}

array array::copy_of(const array_view& source) {
  array made = allocate(source.spec());
  source.copy_to(made.view_);
  return made;
}

array array::adopt(array_view memory, std::shared_ptr<const void> owner) {
  if (!memory.contiguous()) {
    refuse("cannot adopt a strided view of {}; copy it", to_string(memory.spec()));
  }
  array made;
  made.view_ = std::move(memory);
  made.storage_ = std::make_shared<storage>(std::move(owner));
  return made;
}

const array_view& array::writable() const {
  if (!array_sharing::is_writable(*this)) {
    fail(errc::invalid_state, "{} is read-only; an array that was sent or received must be copied first",
         to_string(spec()));
  }
  return view_;
}

array array::part(std::int64_t first, std::int64_t count) const {
  if (first < 0 || count < 0 || count > size() - first) {
    refuse("{} elements from position {} are outside {}", count, first, to_string(spec()));
  }
  array piece = *this;
  piece.view_ = {const_cast<std::byte*>(view_.data()) + (first * size_of(type())),
                 {type(), {count}},
                 {.read_only = view_.read_only(), .on_gpu = view_.on_gpu(), .stream = view_.stream()}};
  return piece;
}

array array::reshaped(extents new_shape) const {
  array same = *this;
  same.view_ = view_.reshaped(std::move(new_shape));
  return same;
}

void array_sharing::freeze(const array& memory) noexcept {
  if (memory.storage_ && !memory.lent_) {
    memory.storage_->frozen.store(true, std::memory_order_relaxed);
  }
}

array array_sharing::thaw(const array& memory) {
  return array::adopt(memory.view_, memory.storage_);
}

array array_sharing::make_own(array memory) {
  if (memory.storage_.use_count() != 1 || memory.lent_ || memory.view_.read_only()) {
    return array::copy_of(memory);
  }
  std::atomic_thread_fence(std::memory_order_acquire);  // Another thread may have read it last.
  memory.storage_->frozen = false;
  return memory;
}

bool array_sharing::is_writable(const array& memory) noexcept {
  return !memory.view_.read_only() &&
         !(memory.storage_ && memory.storage_->frozen.load(std::memory_order_relaxed));
}

}  // namespace troupe
