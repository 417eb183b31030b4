#include <troupe/actors/parameters/shard/term_sums.hpp>
#include <troupe/messages/arrays/array_sharing.hpp>

#include <limits>

namespace troupe {

sum_tree::subtree term_sums::reach_of(const exchange& term) const {
  const proto::Push& push = term.body.push();
  return sum_tree::climb({push.partials(0).position(), 1}, push.slices(), [&](sum_tree::subtree wanted) {
    const auto found = sums_.find({push.pieces(0), wanted.first});
    return found != sums_.end() && found->second.span == wanted.span;
  });
}

bool term_sums::completes(const exchange& term) const {
  return reach_of(term).span >= term.body.push().slices();
}

void term_sums::move_to(stretch& part, int piece, sum_tree::subtree within) {
  const auto end = sums_.lower_bound({piece, within.first + within.span});
  for (auto sum = sums_.lower_bound({piece, within.first}); sum != end; sum = sums_.erase(sum)) {
    const auto at = std::ranges::upper_bound(part.positions, sum->first.second) - part.positions.begin();
    part.positions.insert(part.positions.begin() + at, sum->first.second);
    part.gradients.insert(part.gradients.begin() + at, std::move(sum->second.values));
  }
}

void term_sums::add(const exchange& term, piece_holder& holder, shard_work& work) {
  const int piece = term.body.push().pieces(0);
  const sum_tree::subtree reached = reach_of(term);
  stretch part{.gradients = term.gradients, .positions = {term.body.push().partials(0).position()}};
  move_to(part, piece, reached);
  subtree_sum made{term.gradients.front(), reached.span, false};
  if (part.gradients.size() > 1 || array_sharing::is_lent(made.values)) {
    made.has_room = std::none_of(sums_.lower_bound({piece, 0}), sums_.lower_bound({piece + 1, 0}),
                                 [](const auto& other) { return other.second.has_room; });
    made.values = made.has_room ? holder.room_for_sum(term.pushed.front().elements, made.values.type())
                                : holder.spare_room(made.values.spec());
    work.sum(part, made.values);
  }
  sums_.insert_or_assign({piece, reached.first}, std::move(made));
}

void term_sums::hand_over(int piece, stretch& part) {
  move_to(part, piece, {0, std::numeric_limits<std::int64_t>::max()});
}

}  // namespace troupe
