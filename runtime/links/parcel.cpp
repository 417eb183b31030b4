#include <troupe/messages/text/fail.hpp>
#include <troupe/runtime/links/parcel.hpp>

#include <algorithm>
#include <array>
#include <bit>

namespace troupe {

/// Keeps used memory by size class. Fresh memory of a chunk's size would cost a page fault for every 4 KiB.
class parcel_pool {
public:
  [[nodiscard]] std::vector<std::byte> take(std::size_t size) {
    const std::size_t index = class_of(size);
    if (spare_[index].empty()) {
      return std::vector<std::byte>((std::size_t{1} << index) + head_room);
    }
    std::vector<std::byte> memory = std::move(spare_[index].back());
    spare_[index].pop_back();
    spare_bytes_ -= memory.size();
    return memory;
  }

  void give(std::vector<std::byte> memory) {
    if (spare_bytes_ + memory.size() <= max_spare_bytes) {
      spare_bytes_ += memory.size();
      spare_[class_of(memory.size())].push_back(std::move(memory));
    }
  }

private:
  static constexpr std::size_t head_room = 64;  // So that a header and a power of two waste nothing.
  static constexpr std::size_t max_spare_bytes = std::size_t{8} << 20;

  static std::size_t class_of(std::size_t size) {
    return std::bit_width(std::max(size, 2 * head_room) - head_room - 1);
  }

  std::array<std::vector<std::vector<std::byte>>, 33> spare_;
  std::size_t spare_bytes_ = 0;
};

parcel::parcel(std::shared_ptr<parcel_pool> pool, std::size_t size)
    : pool_{std::move(pool)}, memory_{pool_->take(size)}, size_{size} {}

parcel::~parcel() {
  if (pool_) {
    pool_->give(std::move(memory_));
  }
}

parcel_router::parcel_router(event_loop& loop) : loop_{loop}, pool_{std::make_shared<parcel_pool>()} {}

parcel_router::box_id parcel_router::open(std::shared_ptr<parcel_box> box) {
  if (opened_ == std::numeric_limits<std::int32_t>::max()) {
    fail(errc::out_of_memory, "this node has used up its {} boxes for parcels", opened_);
  }
  boxes_.emplace(++opened_, std::move(box));
  return opened_;
}

parcel_box* parcel_router::find(box_id id) const {
  const auto found = boxes_.find(id);
  return found != boxes_.end() ? found->second.get() : nullptr;
}

void parcel_router::send_to_self(box_id id, std::span<const std::byte> head,
                                 std::span<const std::byte> payload) {
  parcel& copy = to_self_->emplace_back(id, make_parcel(head.size() + payload.size())).second;
  std::ranges::copy(payload, std::ranges::copy(head, copy.writable().begin()).out);
  // Tasks may run in any order, so each takes whichever parcel is the oldest.
  loop_.post([this, waiting = std::weak_ptr{to_self_}] {
    if (const auto alive = waiting.lock()) {
      auto [box, oldest] = std::move(alive->front());
      alive->pop_front();
      deliver(box, std::move(oldest));
    }
  });
}

void parcel_router::deliver(box_id id, parcel received) {
  if (const auto found = boxes_.find(id); found != boxes_.end()) {
    std::shared_ptr{found->second}->on_parcel(std::move(received));  // A copy, because the box may close.
  }
}

}  // namespace troupe
