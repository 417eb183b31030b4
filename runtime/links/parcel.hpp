#pragma once

// Parcels are plain bytes for a numbered box on another node. They share a link with the actors' messages, in
// order, but skip Protobuf, mailboxes and replies, which would cost a small collective several times its due.
// Their senders bound how many are under way.

#include <troupe/messages/error.hpp>
#include <troupe/runtime/loop/event_loop.hpp>

#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace troupe {

namespace proto {
class NodeStatus;
}

class parcel_pool;

/// Received bytes, aligned for any element type. Use and destroy it with its node's loop lock.
class parcel {
public:
  /// Every parcel has at least this many bytes.
  static constexpr std::size_t head_size = 40;

  parcel() = default;
  parcel(std::shared_ptr<parcel_pool> pool, std::size_t size);
  parcel(parcel&&) noexcept = default;
  ~parcel();

  parcel& operator=(parcel other) noexcept {
    std::swap(pool_, other.pool_);
    std::swap(memory_, other.memory_);
    std::swap(size_, other.size_);
    return *this;
  }

  [[nodiscard]] std::span<const std::byte> bytes() const noexcept { return {memory_.data(), size_}; }
  [[nodiscard]] std::span<std::byte> writable() noexcept { return {memory_.data(), size_}; }

private:
  std::shared_ptr<parcel_pool> pool_;
  std::vector<std::byte> memory_;
  std::size_t size_ = 0;
};

class parcel_box {
public:
  virtual ~parcel_box() = default;

  virtual void on_parcel(parcel received) = 0;

  /// A large parcel has begun with `head`. The box may name a place for the `size` bytes that follow, and
  /// then gets a parcel of the head alone. Nothing is written there once the box has closed.
  [[nodiscard]] virtual std::byte* landing_for(const parcel& head, std::size_t size) = 0;

  /// Some link that was congested no longer is.
  virtual void on_room() = 0;

  /// The link to a node has ended with no goodbye, so its last parcels may be missing.
  virtual void on_link_lost(std::uint64_t node, const error& cause) = 0;

  /// The node is leaving the job. The box must close itself.
  virtual void leave() = 0;

  /// Adds what it waits for, to follow "waits for".
  virtual void list_waits(std::vector<std::string>& lines) const = 0;

  virtual void describe(proto::NodeStatus& status) const = 0;
};

/// A node's boxes.
class parcel_router {
public:
  /// From 1 to 2^31 - 1, and never reused.
  using box_id = std::uint32_t;

  explicit parcel_router(event_loop& loop);

  [[nodiscard]] box_id open(std::shared_ptr<parcel_box> box);
  void close(box_id id) { boxes_.erase(id); }

  /// Memory to receive into, which is likely to be in a cache.
  [[nodiscard]] parcel make_parcel(std::size_t size) const { return {pool_, size}; }

  /// Null if it is closed.
  [[nodiscard]] parcel_box* find(box_id id) const;

  /// Drops the parcel if the box is closed.
  void deliver(box_id id, parcel received);

  /// What a link does for another node, for a box of this one. Parcels arrive in order, in later tasks.
  void send_to_self(box_id id, std::span<const std::byte> head, std::span<const std::byte> payload);

  /// Calls `visit` on each box, which may open and close boxes.
  template <class Visit>
  void for_each_box(const Visit& visit) const {
    for (auto next = boxes_.begin(); next != boxes_.end();) {
      const auto [id, box] = *next;
      visit(*box);
      next = boxes_.upper_bound(id);
    }
  }

private:
  using outbox = std::deque<std::pair<box_id, parcel>>;

  event_loop& loop_;
  std::shared_ptr<outbox> to_self_ = std::make_shared<outbox>();
  std::shared_ptr<parcel_pool> pool_;
  std::map<box_id, std::shared_ptr<parcel_box>> boxes_;
  box_id opened_ = 0;
};

}  // namespace troupe
