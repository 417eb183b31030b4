#pragma once

#include <troupe/actors/collectives/algorithms/participants.hpp>
#include <troupe/actors/collectives/transport/note.hpp>
#include <troupe/messages/array.hpp>

#include <atomic>
#include <memory>
#include <optional>
#include <vector>

namespace troupe {

class link;
class data_plane;
class segment;

/// A chunk that a peer on this host may read where it lies.
struct loan {
  std::uint64_t segment;
  std::uint64_t offset;
  std::uint64_t staging;   ///< The lender's staging segment, which starts with its seal.
  std::uint64_t writable;  ///< Not 0 if the reader may put its result in the chunk's place.
};

/// Carries one member's parcels to the other members of its group, known as peers.
///
/// Chunks for a peer that shares memory are lent. They lie in memory that Troupe allocated, or are copied to
/// a slot of the staging segment. A member that gives up breaks its *seal* before its caller can reuse a
/// buffer, and a reader trusts what it has read only if the lender's seal is whole afterwards.
class chunk_transport {
public:
  static constexpr std::int64_t staging_budget = std::int64_t{16} << 20;
  static constexpr int no_slot = -1;

  struct address {
    std::uint64_t node;
    parcel_router::box_id box;
  };

  /// Bytes in shared memory.
  struct place {
    std::shared_ptr<segment> home;
    std::span<const std::byte> bytes;
    int slot = no_slot;
    bool writable = false;
  };

  struct borrowed {
    std::byte* data;
    const std::atomic<bool>* seal;
  };

  chunk_transport(data_plane& links, std::uint64_t own_node, std::vector<address> peers,
                  std::int64_t slot_bytes)
      : links_{links}, own_node_{own_node}, peers_{std::move(peers)}, slot_bytes_{slot_bytes} {}

  /// Breaks the seal.
  ~chunk_transport();

  chunk_transport(const chunk_transport&) = delete;
  chunk_transport& operator=(const chunk_transport&) = delete;

  /// Does nothing if the peer is gone. The coordinator tells of that.
  void send(int peer, const note& head, std::span<const std::byte> payload);

  [[nodiscard]] bool shares_memory(int peer) const;

  /// Whether parcels for the peer are waiting for room in its lane.
  [[nodiscard]] bool is_congested(int peer) const;

  /// Where peers can read `bytes`: in place if they are `lasting` and shared, or else in a slot, which the
  /// caller holds. Nothing if no slot is free.
  [[nodiscard]] std::optional<place> share(std::span<const std::byte> bytes, bool lasting);

  /// Sends a loan, and holds its slot. Returns false if the peer cannot map it.
  bool lend(int peer, note head, const place& lent);

  /// A slot is free when each hold on it has been released.
  void release(int slot);

  /// Valid until the node next hears from the peer. Nothing if the peer has given up or gone.
  [[nodiscard]] std::optional<borrowed> borrow(int peer, const loan& lent, std::int64_t bytes);

private:
  [[nodiscard]] link* link_to(int peer) const;
  bool open_staging();

  data_plane& links_;
  std::uint64_t own_node_;
  std::vector<address> peers_;
  std::int64_t slot_bytes_;
  std::shared_ptr<segment> staging_;
  std::vector<int> holds_;
  std::vector<int> free_slots_;  // The last is the likeliest to be in a cache.
};

/// One call's way to its participants.
struct call_port {
  chunk_transport& transport;
  const participants& members;
  note stamp;  ///< Its sender is this member's position.

  [[nodiscard]] int self() const { return stamp.sender; }

  [[nodiscard]] note marked(note::kind what, std::uint32_t flow = 0) const {
    note head = stamp;
    head.what = what;
    head.flow = flow;
    return head;
  }
};

}  // namespace troupe
