#pragma once

#include <troupe/actors/parameters/shard/piece_holder.hpp>
#include <troupe/kernels/arithmetic/sum_tree.hpp>

#include <map>

namespace troupe {

/// Where weights are sharded, a trainer has no room to add its slices up, so each slice's gradient of a piece
/// comes to the owner as a *term*. This adds each term as it comes, to the sums of the subtrees beside it in
/// the fixed tree. No trainer waits for another, and the order of the terms changes no bit.
class term_sums {
public:
  /// Whether the piece lacks no other term. Such a one is not given to `add`.
  [[nodiscard]] bool completes(const exchange& term) const;

  /// When `work` is done, the term's memory is free.
  void add(const exchange& term, piece_holder& holder, shard_work& work);

  /// `part` has the term that completes a piece. Gives it the sums of all the others.
  void hand_over(int piece, stretch& part);

  void clear() noexcept { sums_.clear(); }

private:
  struct subtree_sum {
    array values;
    std::int64_t span;
    bool has_room;  ///< It lies where the piece's whole sum will.
  };

  /// The highest node that the term makes whole.
  [[nodiscard]] sum_tree::subtree reach_of(const exchange& term) const;
  void move_to(stretch& part, int piece, sum_tree::subtree within);

  std::map<std::pair<int, std::int64_t>, subtree_sum> sums_;  // By piece and first slice.
};

}  // namespace troupe
