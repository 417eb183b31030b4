#include <troupe/actors/training/training_state.hpp>
#include <troupe/kernels/cpu/simd.hpp>
#include <troupe/messages/array_sharing.hpp>
#include <troupe/messages/fail.hpp>
#include <troupe/messages/failure.hpp>

#include <algorithm>
#include <cmath>

namespace troupe {

const array& slice::buffer(bool zeroed) {
  if (reported_) {
    fail(errc::invalid_state, "slice {} has been reported already", index());
  }
  if (!buffer_) {
    buffer_ = owner_->sums_.take_buffer();
    if (zeroed) {
      std::ranges::fill(buffer_->writable().values<float>(), 0.0F);
    }
  }
  return *buffer_;
}

std::span<float> slice::gradients() {
  return buffer(true).writable().values<float>();
}

array_view slice::gradient(std::string_view parameter) {
  return owner_->given().layout.part(buffer(true), parameter).writable();
}

void slice::skip_zeroing() {
  buffer(false);
}

void slice::report(double loss_sum, std::optional<double> weight) {
  if (weight && (!std::isfinite(*weight) || *weight < 0)) {
    refuse("the weight of slice {} is {}, and must be finite and not negative", index(), *weight);
  }
  owner_->report(index(), {buffer(true), loss_sum, weight.value_or(static_cast<double>(samples().size()))});
  buffer_.reset();
  reported_ = true;
}

std::span<const float> training_step::weights() const {
  return owner_->given().weights.values<float>();
}

array_view training_step::weight(std::string_view parameter) const {
  return owner_->given().layout.part(owner_->given().weights, parameter);
}

training_state::training_state(setup given)
    : setup_{std::move(given)},
      schedule_{setup_.plan},
      sums_{setup_.allocate_gradients},
      progress_{.total_steps = schedule_.steps(), .steps_per_epoch = schedule_.steps_per_epoch()} {}

training_step* training_state::open_step() {
  step_.slices_.clear();
  if (progress_.steps == progress_.total_steps) {
    return nullptr;
  }
  step_.index_ = progress_.steps;
  for (slice_plan& plan : slices_for(step_.index_)) {
    step_.slices_.push_back({*this, std::move(plan)});
  }
  sums_.start(schedule_.slices_in(step_.index_));
  open_ = true;
  return &step_;
}

std::optional<std::string> training_state::find_fault(const partial_sums::partial& leaf) const {
  if (!std::isfinite(leaf.loss)) {
    return fmt::format("the loss is not finite ({})", leaf.loss);
  }
  const std::span gradients = leaf.gradients.values<float>();
  if (!setup_.plan.check_finite() || cpu::all_finite(gradients)) {
    return std::nullopt;
  }
  const auto culprit = std::ranges::find_if(gradients, [](float value) { return !std::isfinite(value); });
  return fmt::format("the gradient of '{}' is not finite ({})",
                     setup_.layout.name_at(culprit - gradients.begin()), *culprit);
}

void training_state::report(std::int64_t index, partial_sums::partial leaf) {
  if (const auto fault = objection_ ? std::nullopt : find_fault(leaf)) {
    objection_ = make_error(errc::not_finite,
                            "{} in slice {} on rank {}; try a lower learning rate, and look for "
                            "infinities, NaNs or unscaled values in the data",
                            *fault, index, setup_.rank);
  }
  sums_.add(index, std::move(leaf));
}

message<proto::Push> training_state::finish_step() {
  if (const auto forgotten = std::ranges::find(step_.slices_, false, &slice::reported_);
      forgotten != step_.slices_.end()) {
    fail(errc::invalid_state, "step {}: slice {} has not been reported", step_.index_, forgotten->index());
  }
  message<proto::Push> push;
  push.body.set_step(step_.index_);
  push.body.set_rate(schedule_.rate_at(step_.index_));
  if (objection_) {
    *push.body.mutable_objection() = to_proto(*objection_);
  }
  for (const auto& [first, sum] : sums_.sums()) {
    proto::Push::Partial& partial = *push.body.add_partials();
    partial.set_first_slice(first);
    partial.set_loss(sum.loss);
    partial.set_weight(sum.weight);
    push.arrays.push_back(array_sharing::lend(sum.gradients));
  }
  open_ = false;
  return push;
}

void training_state::applied(const proto::Applied& outcome) {
  ++progress_.steps;
  progress_.loss_sum = outcome.loss();
  progress_.weight = outcome.weight();
}

}  // namespace troupe
