#include <troupe/actors/parameters/optimizer.hpp>
#include <troupe/actors/training/step_saver.hpp>
#include <troupe/actors/training/training_state.hpp>
#include <troupe/messages/array_sharing.hpp>
#include <troupe/messages/fail.hpp>
#include <troupe/messages/failure.hpp>

#include <algorithm>
#include <cmath>

namespace troupe {

training_state::training_state(setup given, std::int64_t steps, std::span<const array> stored)
    : setup_{std::move(given)},
      schedule_{setup_.plan},
      sums_{setup_.allocate_gradients, std::bind_front(&porter::add, setup_.carrier)},
      progress_{.steps = steps,
                .total_steps = schedule_.steps(),
                .steps_per_epoch = schedule_.steps_per_epoch(),
                .slices = setup_.plan.slices()} {
  if (!stored.empty()) {
    stored_state_ = stored.front();
    note(restore_outcome(stored.back()));
  }
}

void training_state::begin() {
  checkpoints_.clear();
  if (stored_state_ && setup_.load_state) {
    const std::span bytes = stored_state_->values<char>();
    setup_.load_state({bytes.data(), bytes.size()});
  }
  stored_state_.reset();
}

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

void training_state::object(std::int64_t index, const std::string& fault) {
  *push_.mutable_objection() =
      to_proto(make_error(errc::not_finite,
                          "{} in slice {} on rank {}; try a lower learning rate, and look for "
                          "infinities, NaNs or unscaled values in the data",
                          fault, index, setup_.rank));
}

void training_state::add_rows(std::int64_t index, const std::string& table,
                              std::span<const std::uint64_t> keys, const array_view& gradients) {
  const int number = setup_.layout.table_named(table);
  const row_batch& added =
      rows_.emplace_back(copy_rows(setup_.layout, number, keys, gradients, row_buffers_, setup_.carrier));
  proto::Push::Rows& rows = *push_.add_rows();
  rows.set_table(number);
  rows.set_position(index);
  if (!push_.has_objection() && setup_.layout.on_non_finite() != non_finite::ignore) {
    if (const auto found = setup_.carrier.find_non_finite(added.values)) {
      object(index, fmt::format("the gradient of '{}' is not finite ({})", table, found->second));
    }
  }
}

void training_state::adjust(group_settings changes) {
  proto::Push trial;
  add_settings(trial, setup_.layout.wire(), step_.index_, {&changes, 1}, setup_.operators);
  changes_.push_back(std::move(changes));
}

std::optional<std::string> training_state::find_fault(const partial_sums::partial& leaf) const {
  if (!std::isfinite(leaf.loss)) {
    return fmt::format("the loss is not finite ({})", leaf.loss);
  }
  const catalog& layout = setup_.layout;
  if (const auto found = layout.on_non_finite() == non_finite::ignore
                             ? std::nullopt
                             : setup_.carrier.find_non_finite(leaf.gradients)) {
    return fmt::format("the gradient of '{}' is not finite ({})",
                       layout.name(layout.parameter_at(found->first)), found->second);
  }
  return std::nullopt;
}

void training_state::wait_for_stream() const {
  if (const array_view& weights = setup_.weights.writable(); weights.on_gpu()) {
    setup_.carrier.wait_for(
        {weights.writable_data(), weights.spec(), {.on_gpu = true, .stream = setup_.stream}});
  }
}

void training_state::report(std::int64_t index, partial_sums::partial leaf) {
  wait_for_stream();
  if (const auto fault = push_.has_objection() ? std::nullopt : find_fault(leaf)) {
    object(index, *fault);
  }
  try {
    sums_.add(index, std::move(leaf));
  } catch (const error& failure) {  // Other slices have gone with it, so the step must not be applied.
    *push_.mutable_objection() =
        to_proto(failure.during(fmt::format("adding slice {} on rank {}", index, setup_.rank)));
    throw;
  }
}

message<proto::TakeStep> training_state::finish_step() {
  if (const auto forgotten = std::ranges::find(step_.slices_, false, &slice::reported_);
      forgotten != step_.slices_.end()) {
    fail(errc::invalid_state, "step {}: slice {} has not been reported", step_.index_, forgotten->index());
  }
  wait_for_stream();
  const std::int64_t steps = step_.index_ + 1;
  const std::int64_t every =
      setup_.plan.checkpoint_every() > 0 ? setup_.plan.checkpoint_every() : progress_.steps_per_epoch;
  message<proto::TakeStep> step;
  step.body.set_last(steps == progress_.total_steps);
  step.body.set_save(setup_.plan.checkpoints() && (steps % every == 0 || step.body.last()));
  const bool brings_state = step.body.save() && setup_.trainer == 0;
  const std::string state = brings_state && setup_.save_state ? setup_.save_state() : "";

  exchange request{.rows = std::exchange(rows_, {})};
  proto::Push& push = *request.body.mutable_push() = std::exchange(push_, {});
  push.set_id(steps);
  push.set_meet(step.body.save() || steps % progress_.steps_per_epoch == 0);
  add_settings(push, setup_.layout.wire(), step_.index_, std::exchange(changes_, {}), setup_.operators);
  if (setup_.layout.parameters() > 0) {
    push.add_spans()->set_end(setup_.layout.parameters());
  }
  for (int table = 0; table < setup_.layout.wire().tables_size(); ++table) {
    push.add_tables(table);
  }
  for (const auto& [first, sum] : sums_.sums()) {
    proto::Push::Partial& partial = *push.add_partials();
    partial.set_position(first);
    partial.set_loss(sum.loss);
    partial.set_weight(sum.weight);
    request.gradients.insert(request.gradients.end(), push.spans_size(), array_sharing::lend(sum.gradients));
  }
  message<proto::Exchange> packed = std::move(request).pack();
  step.body.mutable_push()->Swap(packed.body.mutable_push());
  step.arrays = std::move(packed.arrays);
  if (brings_state) {
    step.arrays.push_back(array::copy_of(state));
  }
  open_ = false;
  return step;
}

void training_state::note(const proto::Outcome& outcome) {
  progress_.loss_sum = outcome.loss();
  progress_.weight = outcome.weight();
  progress_.norm = outcome.has_norm() ? std::optional{outcome.norm()} : std::nullopt;
  progress_.skipped = outcome.skipped();
}

void training_state::applied(const proto::StepTaken& taken) {
  ++progress_.steps;
  note(taken.outcome());
  checkpoints_.clear();
  for (const proto::StepTaken::Checkpoint& ended : taken.checkpoints()) {
    using outcome = result<std::filesystem::path>;
    checkpoints_.push_back(
        {ended.step(), ended.has_failure() ? outcome{from_proto(ended.failure())} : outcome{ended.folder()}});
  }
}

}  // namespace troupe
