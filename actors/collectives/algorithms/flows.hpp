#pragma once

// Each collective is a list of *flows*. A flow takes a range of elements from one rank, or reduces it from
// all, and gives it to one rank or to all, by way of its *owner*.
//
// A large allreduce has one flow for each rank, which sums its range and sends it back: every rank sends and
// receives 2(n-1)/n of the buffer, as in a ring, but the sum keeps its fixed order. In a star the hub owns
// all.

#include <troupe/actors/collectives/algorithms/participants.hpp>
#include <troupe/actors/collectives/algorithms/signature.hpp>

#include <functional>

namespace troupe {

struct flow {
  static constexpr int everyone = -1;

  int origin;
  int owner;
  int receiver;
  std::int64_t count;
  std::int64_t source_first;  ///< In the origin's input.
  std::int64_t target_first;  ///< In the receiver's output.
};

/// Calls `take` with each flow that is not empty, in the same order on every rank. `lengths` are those that
/// the ranks declared, one rank after another.
void list_flows(const signature& call, const participants& members, std::span<const std::int64_t> lengths,
                const std::function<void(const flow&)>& take);

/// Whom one position exchanges a flow with. The routes form a tree around the owner. In each other team, one
/// *delegate* adds its team's inputs and hands the result round, so a flow crosses to a host once each way.
struct flow_routes {
  const participants& members;
  const flow& whole;

  /// The next position on the way to the owner.
  [[nodiscard]] int parent_of(int position) const {
    if (members.is_star()) {
      return whole.owner;
    }
    const int delegate = delegate_of(members.team_of(position));
    return delegate == position ? whole.owner : delegate;
  }

  /// Calls `take(child, first, ranks)` for `position` and each of its children, which stands for `ranks`
  /// ranks from `first` on. They come in order.
  template <class Take>
  void for_each_branch(int position, const Take& take) const {
    const auto singly = [&](int first, int count) {
      for (int member = first; member < first + count; ++member) {
        take(member, member, 1);
      }
    };
    if (position == members.hub()) {
      singly(0, members.size());
    } else if (position == whole.owner) {
      for (const participants::team& team : members.teams()) {
        team.has(position) ? singly(team.first, team.size) : take(delegate_of(team), team.first, team.size);
      }
    } else if (const participants::team& team = members.team_of(position);
               !members.is_star() && delegate_of(team) == position) {
      singly(team.first, team.size);
    } else {
      singly(position, 1);
    }
  }

  [[nodiscard]] int delegate_of(const participants::team& team) const {
    return team.has(whole.owner) ? whole.owner : team.first + (whole.owner % team.size);
  }
};

}  // namespace troupe
