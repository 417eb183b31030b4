#pragma once

#include <troupe/kernels/arithmetic/sum_tree.hpp>

#include <algorithm>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

namespace troupe {

/// The sizes at which the algorithms change. Tests lower them, so that small inputs reach every path. All
/// members of a group use its first member's.
struct collective_tuning {
  /// Up to this much in all travels with the signatures. Between hosts, where a round trip costs more, 4
  /// times it.
  std::int64_t ride_bytes = std::int64_t{16} << 10;
  std::int64_t local_chunk_bytes = std::int64_t{128} << 10;
  std::int64_t remote_chunk_bytes = std::int64_t{512} << 10;
  std::uint64_t host = 0;  ///< If not 0, stands for this node's host. It is each member's own.
};

/// Those who take part in a run of calls: a whole group, or a sender and its receiver. They are known by
/// position, and the hub of a star has the position after the last.
class participants {
public:
  struct member {
    int peer;  ///< Its rank in the group.
    int job_rank;
    std::uint64_t host;
  };

  /// A whole subtree of the fixed sum that lies on one host, and is no part of a larger one that does.
  struct team {
    int first;
    int size;

    [[nodiscard]] bool has(int position) const { return position >= first && position < first + size; }
  };

  /// `hub_peer` is negative unless this is a star.
  participants(std::vector<member> members, int hub_peer, const collective_tuning& tuning)
      : members_{std::move(members)}, hub_peer_{hub_peer}, tuning_{tuning} {
    find_teams(0, size());
  }

  [[nodiscard]] int size() const noexcept { return static_cast<int>(members_.size()); }
  [[nodiscard]] std::span<const member> members() const noexcept { return members_; }
  [[nodiscard]] bool is_star() const noexcept { return hub_peer_ >= 0; }
  [[nodiscard]] int hub() const noexcept { return size(); }
  [[nodiscard]] int peer_at(int position) const {
    return position == hub() ? hub_peer_ : members_[position].peer;
  }

  [[nodiscard]] std::span<const team> teams() const noexcept { return teams_; }
  [[nodiscard]] bool on_one_host() const noexcept { return teams_.size() == 1; }

  [[nodiscard]] std::int64_t ride_limit() const noexcept {
    return tuning_.ride_bytes * (on_one_host() ? 1 : 4);
  }

  [[nodiscard]] std::int64_t chunk_limit() const noexcept {
    return on_one_host() ? tuning_.local_chunk_bytes : tuning_.remote_chunk_bytes;
  }

  [[nodiscard]] const team& team_of(int position) const {
    return *std::prev(std::ranges::upper_bound(teams_, position, {}, &team::first));
  }

private:
  void find_teams(int first, int count) {
    const auto elsewhere = [&](const member& other) { return other.host != members_[first].host; };
    if (std::ranges::none_of(members().subspan(first, count), elsewhere)) {
      teams_.push_back({first, count});
      return;
    }
    const auto left = static_cast<int>(sum_tree::split(0, count - 1));
    find_teams(first, left);
    find_teams(first + left, count - left);
  }

  std::vector<member> members_;
  int hub_peer_;
  collective_tuning tuning_;
  std::vector<team> teams_;
};

}  // namespace troupe
