#include <troupe/actors/collectives/transport/chunk_transport.hpp>
#include <troupe/runtime/links/data_plane.hpp>
#include <troupe/runtime/loop/future_state.hpp>

#include <cstring>

namespace troupe {
namespace {

constexpr std::int64_t page_bytes = 4096;
constexpr std::int64_t seal_bytes = page_bytes;

/// Whole pages, with one to spare, so that a chunk may start anywhere in the first.
std::int64_t slot_pitch(std::int64_t slot_bytes) {
  return (((slot_bytes - 1) / page_bytes) + 2) * page_bytes;
}

/// True while it is whole. A segment that has been freed reads as zeros, and so as broken.
std::atomic<bool>& seal_in(std::span<std::byte> staging) {
  return *reinterpret_cast<std::atomic<bool>*>(staging.data());
}

}  // namespace

chunk_transport::~chunk_transport() {
  if (staging_) {
    seal_in(staging_->bytes()) = false;
  }
}

link* chunk_transport::link_to(int peer) const {
  const auto found = links_.member_links().find(peers_[peer].node);
  return found == links_.member_links().end() ? nullptr : found->second;
}

void chunk_transport::send(int peer, const note& head, std::span<const std::byte> payload) {
  if (link* way = link_to(peer)) {
    way->send_parcel(peers_[peer].box, bytes_of_one(head), payload);
  } else if (peers_[peer].node == own_node_) {
    links_.parcels().send_to_self(peers_[peer].box, bytes_of_one(head), payload);
  }
}

bool chunk_transport::shares_memory(int peer) const {
  const link* way = link_to(peer);
  return way != nullptr && way->shares_memory();
}

bool chunk_transport::is_congested(int peer) const {
  const link* way = link_to(peer);
  return way != nullptr && way->is_congested();
}

// Only the pages that are used take memory. Without a descriptor to spare, chunks go through the lane.
bool chunk_transport::open_staging() {
  const auto slots = static_cast<int>(std::min<std::int64_t>(staging_budget / slot_bytes_, 256));
  if (!staging_ && detail::attempt([&] {
        staging_ =
            links_.segments().add(seal_bytes + (slots * slot_pitch(slot_bytes_)), segment::on_fork::ignore);
      })) {
    seal_in(staging_->bytes()) = true;
    holds_.resize(slots);
    for (int slot = slots - 1; slot >= 0; --slot) {
      free_slots_.push_back(slot);
    }
  }
  return staging_ != nullptr;
}

std::optional<chunk_transport::place> chunk_transport::share(std::span<const std::byte> bytes, bool lasting) {
  if (!open_staging()) {
    return std::nullopt;
  }
  if (auto home = lasting ? links_.segments().find(bytes) : nullptr) {
    return place{std::move(home), bytes};
  }
  if (free_slots_.empty() || std::ssize(bytes) > slot_bytes_) {
    return std::nullopt;
  }
  const int slot = free_slots_.back();
  free_slots_.pop_back();
  holds_[slot] = 1;
  // A peer was the last to read the slot. `memcpy` writes whole cache lines without first fetching them from
  // there, which `copy_bytes` cannot, and it has its full speed where both sides start alike in their pages.
  const auto shift = static_cast<std::int64_t>(reinterpret_cast<std::uintptr_t>(bytes.data()) % page_bytes);
  std::byte* copy = &staging_->bytes()[seal_bytes + (slot * slot_pitch(slot_bytes_)) + shift];
  std::memcpy(copy, bytes.data(), bytes.size());
  return place{staging_, {copy, bytes.size()}, slot};
}

bool chunk_transport::lend(int peer, note head, const place& lent) {
  link* way = link_to(peer);
  if (way == nullptr || !way->share(staging_) || (lent.home != staging_ && !way->share(lent.home))) {
    return false;
  }
  head.what = note::kind::loan;
  const loan where{lent.home->id(), static_cast<std::uint64_t>(lent.bytes.data() - lent.home->bytes().data()),
                   staging_->id(), lent.writable ? 1U : 0U};
  way->send_parcel(peers_[peer].box, bytes_of_one(head), bytes_of_one(where));
  if (lent.slot != no_slot) {
    ++holds_[lent.slot];
  }
  return true;
}

void chunk_transport::release(int slot) {
  if (slot != no_slot && --holds_[slot] == 0) {
    free_slots_.push_back(slot);
  }
}

std::optional<chunk_transport::borrowed> chunk_transport::borrow(int peer, const loan& lent,
                                                                 std::int64_t bytes) {
  link* way = link_to(peer);
  const mapping* staging = way != nullptr ? way->peer_segment(lent.staging) : nullptr;
  const mapping* home =
      staging == nullptr || lent.segment == lent.staging ? staging : way->peer_segment(lent.segment);
  if (home == nullptr) {
    return std::nullopt;
  }
  if (lent.offset > home->bytes().size() || std::cmp_greater(bytes, home->bytes().size() - lent.offset)) {
    refuse("a lent chunk lies outside its segment");
  }
  return borrowed{&home->bytes()[lent.offset], &seal_in(staging->bytes())};
}

}  // namespace troupe
