#include <troupe/actors/parameters/step_barrier.hpp>
#include <troupe/kernels/sum_tree.hpp>
#include <troupe/messages/array_sharing.hpp>
#include <troupe/messages/fail.hpp>
#include <troupe/messages/failure.hpp>

#include <algorithm>
#include <utility>

namespace troupe {

result<void> step_barrier::check(const message<proto::Push>& push) const {
  const int trainer = push.body.trainer();
  if (trainer < 0 || std::cmp_greater_equal(trainer, pushes_.size())) {
    return make_error(errc::invalid_argument, "there is no trainer {}", trainer);
  }
  if (push.body.step() != step_ || pushes_[trainer]) {
    return make_error(errc::invalid_state, "trainer {} pushed step {} out of turn", trainer,
                      push.body.step());
  }
  const array_spec wanted{element_type::float32, {size_}};
  if (std::cmp_not_equal(push.arrays.size(), push.body.partials_size() + (push.body.in_place() ? 1 : 0)) ||
      std::ranges::any_of(push.arrays, [&](const array& given) { return given.spec() != wanted; })) {
    return make_error(errc::invalid_argument, "trainer {} did not push one {} for each partial sum", trainer,
                      to_string(wanted));
  }
  return {};
}

result<std::optional<step_decision>> step_barrier::add(message<proto::Push> push) {
  if (const result<void> checked = check(push); !checked) {
    return checked.failure();
  }
  const int trainer = push.body.trainer();
  pushes_[trainer] = std::move(push);
  return ++arrived_ == pushes_.size() ? std::optional{decide()} : std::nullopt;
}

step_decision step_barrier::decide() {
  step_decision decision;
  std::vector<double> losses;
  std::vector<double> weights;
  for (auto& slot : pushes_) {  // Trainers take slices in the order of their numbers.
    message<proto::Push> push = std::exchange(slot, std::nullopt).value();
    if (push.body.has_objection() && !decision.objection) {
      decision.objection = from_proto(push.body.objection());
    }
    if (decision.gradients.empty()) {
      decision.rate =
          push.body.rate();  // Of the trainer with the first slice: one machine's cosine serves all.
    }
    for (int i = 0; i < push.body.partials_size(); ++i) {
      decision.gradients.push_back(std::move(push.arrays[i]));
      decision.positions.push_back(push.body.partials(i).first_slice());
      losses.push_back(push.body.partials(i).loss());
      weights.push_back(push.body.partials(i).weight());
    }
    const bool in_place = push.body.in_place() && array_sharing::is_lent(push.arrays.back());
    decision.targets.push_back(in_place ? std::optional{std::move(push.arrays.back())} : std::nullopt);
  }
  const sum_tree tree{decision.positions};
  decision.loss = tree.sum(losses);
  decision.weight = tree.sum(weights);
  arrived_ = 0;
  ++step_;
  return decision;
}

}  // namespace troupe
