#include <troupe/kernels/gpu/pools.hpp>

#include <algorithm>

namespace troupe::gpu {

device_pool::~device_pool() {
  collect();
  card_->destroy(stream_);
}

std::shared_ptr<void> device_pool::allocate(std::int64_t bytes, stream_id first_user) {
  return {card_->allocate(bytes, first_user), [self = shared_from_this()](void* memory) {
            const std::lock_guard lock{self->mutex_};
            self->returned_.push_back(memory);
          }};
}

std::shared_ptr<void> device_pool::allocate_apart(std::int64_t bytes) {
  std::shared_ptr<void> memory{card_->allocate(bytes, stream_), [self = shared_from_this()](void* dropped) {
                                 self->card_->release(dropped, self->stream_);
                                 self->card_->settle(self->stream_);
                               }};
  card_->drain(stream_);
  return memory;
}

void device_pool::collect() noexcept {
  const std::lock_guard lock{mutex_};
  for (void* memory : returned_) {
    card_->release(memory, stream_);
  }
  returned_.clear();
}

pinned_pool::~pinned_pool() {
  for (const buffer& spare : spares_) {
    card_->release_pinned(spare.start);
  }
}

pinned_pool::buffer pinned_pool::make(std::int64_t bytes) {
  for (; held_ + bytes > 2 * std::max(peak_, in_use_ + bytes); spares_.erase(spares_.begin())) {
    held_ -= spares_.front().bytes;
    card_->release_pinned(spares_.front().start);
  }
  const buffer made{static_cast<std::byte*>(card_->allocate_pinned(bytes)), bytes};
  held_ += bytes;
  return made;
}

std::shared_ptr<std::byte> pinned_pool::take(std::int64_t bytes) {
  const std::lock_guard lock{mutex_};
  const auto found = std::ranges::find_if(
      spares_, [bytes](const buffer& spare) { return spare.bytes >= bytes && spare.bytes / 2 <= bytes; });
  buffer taken{};
  if (found != spares_.end()) {
    taken = *found;
    spares_.erase(found);
  } else {
    taken = make(bytes);
  }
  peak_ = std::max(peak_, in_use_ += taken.bytes);
  return {taken.start, [self = shared_from_this(), taken](std::byte*) {
            const std::lock_guard returning{self->mutex_};
            self->in_use_ -= taken.bytes;
            self->spares_.push_back(taken);
          }};
}

}  // namespace troupe::gpu
