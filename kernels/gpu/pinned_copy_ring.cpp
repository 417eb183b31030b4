#include <troupe/kernels/gpu/pinned_copy_ring.hpp>
#include <troupe/messages/arrays/copy_bytes.hpp>
#include <troupe/messages/text/fail.hpp>

#include <algorithm>

namespace troupe::gpu {

pinned_copy_ring::pinned_copy_ring(std::shared_ptr<driver> card, std::shared_ptr<pinned_pool> pinned)
    : card_{std::move(card)}, pinned_{std::move(pinned)}, stream_{card_->make_stream()} {}

pinned_copy_ring::~pinned_copy_ring() {
  card_->destroy(stream_);
}

// Closes the current chunk, and empties the next.
void pinned_copy_ring::turn() {
  if (chunk& last = ring_[current_]; last.used > 0) {
    last.copied = card_->record(stream_);
  }
  chunk& next = ring_[(current_ + 1) % ring_.size()];
  if (next.copied) {
    card_->finish(next.copied);
  }
  for (const auto& [source, target] : next.arriving) {
    copy_bytes(target.data(), source, target.size());
  }
  next = {.memory = std::move(next.memory)};
  current_ = (current_ + 1) % ring_.size();
}

std::span<std::byte> pinned_copy_ring::take_room(std::size_t bytes) {
  const std::int64_t capacity = card_->chunk_bytes();
  if (ring_[current_].used >= capacity) {
    turn();
  }
  chunk& open = ring_[current_];
  if (!open.memory) {
    open.memory = pinned_->take(capacity);
  }
  const std::span room{open.memory.get() + open.used, std::min<std::size_t>(bytes, capacity - open.used)};
  open.used += (std::ssize(room) + 63) / 64 * 64;
  return room;
}

void pinned_copy_ring::upload(std::span<const std::byte> source, std::byte* target) {
  for (std::size_t done = 0; done < source.size();) {
    const std::span room = take_room(source.size() - done);
    copy_bytes(room.data(), &source[done], room.size());
    card_->copy(target + done, room.data(), std::ssize(room), stream_);
    done += room.size();
  }
}

void pinned_copy_ring::fetch(std::span<const download> downloads) {
  const std::lock_guard lock{fetching_};
  if (abandoned_) {
    fail(errc::cancelled, "the device has stopped");
  }
  try {
    for (const auto& [source, target] : downloads) {
      for (std::size_t done = 0; done < target.size();) {
        const std::span room = take_room(target.size() - done);
        card_->copy(room.data(), source + done, std::ssize(room), stream_);
        ring_[current_].arriving.push_back({room.data(), target.subspan(done, room.size())});
        done += room.size();
      }
    }
    std::ranges::for_each(ring_, [this](const chunk&) { turn(); });
  } catch (const std::exception&) {
    card_->settle(stream_);
    std::ranges::for_each(ring_, [](chunk& each) { each.arriving.clear(); });
    throw;
  }
}

void pinned_copy_ring::abandon() {
  const std::lock_guard lock{fetching_};
  abandoned_ = true;
}

}  // namespace troupe::gpu
