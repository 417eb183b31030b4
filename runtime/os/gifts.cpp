#include <troupe/messages/text/fail.hpp>
#include <troupe/runtime/os/fork_copy.hpp>
#include <troupe/runtime/os/gifts.hpp>

#include <pthread.h>

#include <cstring>
#include <map>
#include <mutex>

namespace troupe {
namespace {

/// A page, so that the array is aligned as any other.
constexpr std::size_t header_bytes = 4096;

/// Each takes a file descriptor of the giver's.
constexpr std::size_t max_given = 200;

/// Each takes a mapping of the receiver's, and a fork copies them all. One gift may have any size.
constexpr std::size_t max_held = 1024;
constexpr std::size_t max_held_bytes = std::size_t{1} << 30U;

/// The giver keeps a gift's pages for the next one. They are freed if the receiver holds this much besides,
/// so that a burst leaves little behind.
constexpr std::size_t max_kept_bytes = std::size_t{256} << 20U;

std::atomic_ref<std::uint32_t> given_flag(const std::byte* header) {
  return std::atomic_ref{*reinterpret_cast<std::uint32_t*>(const_cast<std::byte*>(header))};
}

/// The gifts that this process holds, of which a forked child gets copies.
struct held_gifts {
  std::mutex mutex;  // Held across a fork.
  std::map<const mapping*, void*> fork_copies;
  std::size_t bytes = 0;
};

held_gifts& held() {
  static auto* const list = new held_gifts;  // An array may outlive the statics.
  return *list;
}

void before_fork() {
  held().mutex.lock();
  for (auto& [gift, copy] : held().fork_copies) {
    copy = allocate_fork_copy(gift->bytes());
    if (copy != nullptr) {
      std::memcpy(copy, gift->bytes().data(), gift->bytes().size());
    }
  }
}

void in_parent() {
  for (auto& [gift, copy] : held().fork_copies) {
    if (copy != nullptr) {
      munmap(std::exchange(copy, nullptr), gift->bytes().size());
    }
  }
  held().mutex.unlock();
}

void in_child() {
  for (const auto& [gift, copy] : std::exchange(held().fork_copies, {})) {
    move_fork_copy(copy, gift->bytes());
  }
  held().bytes = 0;
  held().mutex.unlock();
}

void give_back(const mapping* gift) {
  const std::lock_guard lock{held().mutex};
  held().bytes -= held().fork_copies.erase(gift) * gift->bytes().size();
  if (held().bytes > max_kept_bytes) {
    madvise(gift->bytes().data() + header_bytes, gift->bytes().size() - header_bytes, MADV_REMOVE);
  }
  given_flag(gift->bytes().data()) = 0;
}

}  // namespace

buffer_pool make_gift_pool(segment_table& segments) {
  const auto allocate = [&segments](std::int64_t bytes) {
    const std::shared_ptr<segment> made = segments.add(header_bytes + bytes, segment::on_fork::ignore);
    made->make_gift();
    return array::adopt({made->bytes().data() + header_bytes, {element_type::uint8, {bytes}}}, made);
  };
  const auto is_given = [](const array& buffer) {
    return given_flag(buffer.bytes().data() - header_bytes).load(std::memory_order_acquire) != 0;
  };
  return buffer_pool{allocate, max_given, is_given};
}

void mark_given(const segment& gift) {
  given_flag(gift.bytes().data()) = 1;
}

array accept_gift(std::shared_ptr<const mapping> gift, array_spec spec) {
  static const int refusal = pthread_atfork(before_fork, in_parent, in_child);
  if (refusal != 0) {
    throw system_failure("taking a peer's shared memory", refusal);
  }
  if (!gift || gift->bytes().size() < header_bytes ||
      std::cmp_greater(spec.size_bytes(), gift->bytes().size() - header_bytes)) {
    refuse("a {} that was given lies outside the shared memory", to_string(spec));
  }
  const mapping* const key = gift.get();
  const std::shared_ptr<const void> owner{key,
                                          [gift = std::move(gift)](const mapping* own) { give_back(own); }};
  const array in_place = array::adopt({key->bytes().data() + header_bytes, std::move(spec)}, owner);
  std::unique_lock lock{held().mutex};
  const bool holds_many = held().fork_copies.size() >= max_held || held().bytes > max_held_bytes;
  if (held().fork_copies.emplace(key, nullptr).second) {
    held().bytes += key->bytes().size();
  }
  lock.unlock();
  return holds_many ? array::copy_of(in_place) : in_place;
}

}  // namespace troupe
