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

std::shared_ptr<std::byte> pinned_pool::take(std::int64_t bytes) {
  buffer taken{nullptr, bytes};
  {
    const std::lock_guard lock{mutex_};
    const auto fits = [bytes](const buffer& spare) {
      return spare.bytes >= bytes && spare.bytes / 2 <= bytes;
    };
    if (const auto found = std::ranges::find_if(spares_, fits); found != spares_.end()) {
      taken = *found;
      spares_.erase(found);
    }
  }
  if (taken.start == nullptr) {
    taken.start = static_cast<std::byte*>(card_->allocate_pinned(bytes));
  }
  return {taken.start, [self = shared_from_this(), taken](std::byte*) { self->give_back(taken); }};
}

void pinned_pool::give_back(buffer spare) noexcept {
  const std::lock_guard lock{mutex_};
  if (spares_.size() == max_spares) {
    card_->release_pinned(spares_.front().start);
    spares_.erase(spares_.begin());
  }
  spares_.push_back(spare);
}

}  // namespace troupe::gpu
