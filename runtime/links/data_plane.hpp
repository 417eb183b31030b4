#pragma once

#include <troupe/runtime/links/link.hpp>
#include <troupe/runtime/os/gifts.hpp>

#include <map>

namespace troupe {

/// What moves arrays past the actors: a node's open links, its shared memory, and its boxes for parcels. Use
/// it with the loop lock.
class data_plane {
public:
  /// Throws if the node has left its job.
  [[nodiscard]] static data_plane& of(const node& home);

  /// The links within the job, and those to guests, by node id.
  [[nodiscard]] const std::map<std::uint64_t, link*>& member_links() const noexcept { return members_; }
  [[nodiscard]] const std::map<std::uint64_t, link*>& guest_links() const noexcept { return guests_; }

  /// Of either kind. Null if there is none.
  [[nodiscard]] link* link_to(std::uint64_t node) const {
    for (const auto* open : {&members_, &guests_}) {
      if (const auto found = open->find(node); found != open->end()) {
        return found->second;
      }
    }
    return nullptr;
  }

  /// An array with any contents, to be filled, sent to that node once, and dropped. It is a gift if it can
  /// be.
  [[nodiscard]] array allocate_for(std::uint64_t node, array_spec spec) {
    const link* way = link_to(node);
    const bool can_give = way != nullptr && way->shares_memory() && spec.size_bytes() >= least_gift_bytes;
    return (can_give ? gifts_ : plain_buffers_).take(std::move(spec));
  }

  [[nodiscard]] segment_table& segments() noexcept { return segments_; }
  [[nodiscard]] parcel_router& parcels() noexcept { return parcels_; }

protected:
  explicit data_plane(event_loop& loop) : parcels_{loop} {}
  ~data_plane() = default;

  [[nodiscard]] std::map<std::uint64_t, link*>& links_like(const link& one) noexcept {
    return one.is_guest() ? guests_ : members_;
  }

private:
  segment_table segments_;
  buffer_pool gifts_ = make_gift_pool(segments_);
  buffer_pool plain_buffers_;
  parcel_router parcels_;
  std::map<std::uint64_t, link*> members_;
  std::map<std::uint64_t, link*> guests_;
};

}  // namespace troupe
