#include <troupe/actors/parameters/shard/optimizer.hpp>
#include <troupe/actors/training/loop/training_state.hpp>
#include <troupe/actors/training/trainer/step_saver.hpp>
#include <troupe/kernels/cpu/simd.hpp>
#include <troupe/messages/arrays/array_sharing.hpp>
#include <troupe/messages/schemas/failure.hpp>
#include <troupe/messages/text/fail.hpp>

#include <algorithm>
#include <cmath>
#include <cstdlib>

namespace troupe {

training_state::training_state(setup given, const message<proto::StepTaken>& started)
    : setup_{std::move(given)},
      schedule_{setup_.plan},
      sums_{setup_.allocate_gradients, std::bind_front(&training_state::add, this)},
      progress_{.total_steps = schedule_.steps(),
                .steps_per_epoch = schedule_.steps_per_epoch(),
                .slices = setup_.plan.slices()} {
  if (const array_copier::place gpu = setup_.carrier.place_of(setup_.weights)) {
    reducer_.emplace(setup_.carrier, *gpu);
  }
  go_to(started);
}

void training_state::go_to(const message<proto::StepTaken>& taken) {
  const proto::Assignment& part = taken.body.assignment();
  trainer_ = part.trainer();
  trainers_ = part.service().trainers();
  replay_until_ = part.replay_until();
  progress_.steps = part.service().first_step();
  note(taken.arrays.empty() ? proto::Outcome{} : restore_outcome(taken.arrays.back()));
  stored_state_ = taken.arrays.empty() ? first_state_ : taken.arrays.front();
  const time_point now = setup_.now();
  // The step at which a member was lost lies about one interval ahead.
  watched_until_ =
      part.watched()
          ? std::optional{now + (3 * std::min<duration>(setup_.snapshot_interval, std::chrono::hours{24}))}
          : std::nullopt;
  watched_until_ = part.watched_throughout() ? time_point::max() : watched_until_;
  pace_.emplace(setup_.snapshot_interval, consistency_of(setup_.plan.catalog()).is_sync(), progress_.steps,
                now);
}

void training_state::begin() {
  checkpoints_.clear();
  if (!first_state_ && setup_.save_state && progress_.steps == 0) {
    first_state_ = array::copy_of(setup_.save_state());
  }
}

void training_state::announce_slice() {
  if (watched_until_) {
    const auto next = std::ranges::find(step_.slices_, false, &slice::reported_);
    const std::int64_t index = next != step_.slices_.end() ? next->index() : -1;
    if (std::exchange(announced_, index) != index) {
      future<void> heard = setup_.announce(step_.index_, index);
      // News of a death may overtake it, so at the step of the last loss the slice waits. An actor's cannot.
      if (index >= 0 && std::abs(step_.index_ - replay_until_) <= 1) {
        std::ignore = heard.get_result();
      }
    }
  }
}

training_step* training_state::open_step() {
  if (stored_state_ && setup_.load_state) {
    const std::span bytes = stored_state_->values<char>();
    setup_.load_state({bytes.data(), bytes.size()});
  }
  stored_state_.reset();
  interrupted_ = false;
  if (watched_until_ && progress_.steps > replay_until_ + 1 && setup_.now() > *watched_until_) {
    watched_until_.reset();
  }
  step_.slices_.clear();
  if (progress_.steps == progress_.total_steps) {
    return nullptr;
  }
  step_.index_ = progress_.steps;
  step_.is_replay_ = step_.index_ < replay_until_;
  for (slice_plan& plan : slices_for(step_.index_)) {
    step_.slices_.push_back({*this, std::move(plan)});
  }
  sums_.start(schedule_.slices_in(step_.index_));
  open_ = true;
  return &step_;
}

std::int64_t training_state::samples_in_step() const {
  std::int64_t count = 0;
  for (const slice& part : step_.slices_) {
    count += std::ssize(part.samples());
  }
  return count;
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
  check_change(setup_.layout, step_.index_, changes, setup_.operators);
  changes_.push_back(std::move(changes));
}

void training_state::share(std::string bytes) {
  constexpr std::size_t most = std::size_t{32} << 20U;  // They ride in a message's Protobuf part.
  if (!consistency_of(setup_.plan.catalog()).is_sync() || bytes.size() > most) {
    refuse("a step can share up to {} bytes, and only under sync; these are {}", most, bytes.size());
  }
  if (trainer_ == 0) {
    push_.set_shared(std::move(bytes));
  }
}

std::set<int> training_state::omitted_in_step() const {
  std::set<int> common = step_.slices_.empty() ? std::set<int>{} : step_.slices_.front().omitted_;
  for (const slice& part : step_.slices_) {
    std::erase_if(common, [&](int parameter) { return !part.omitted_.contains(parameter); });
  }
  return common;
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

void training_state::add(const array& term, const array& total) {
  if (reducer_) {
    adding_ = true;
    reducer_->start({.type = total.type(), .terms = {term, total}, .outputs = {total}});
  } else {
    cpu::combine(reduce_op::sum, total.type(), term.bytes().data(), total.bytes().data(),
                 total.writable().writable_data(), total.size());
  }
}

future<message<proto::TakeStep>> training_state::once_added(message<proto::TakeStep> push) {
  adding_ = false;
  return reducer_.value().idle().then_result(
      [push = std::move(push), rank = setup_.rank](const result<void>& added) mutable {
        if (!added) {
          *push.body.mutable_push()->mutable_objection() =
              to_proto(added.failure().during(fmt::format("adding the slices on rank {}", rank)));
        }
        return std::move(push);
      });
}

void training_state::report(std::int64_t index, partial_sums::partial leaf) {
  wait_for_stream();
  if (const auto fault = push_.has_objection() ? std::nullopt : find_fault(leaf)) {
    object(index, *fault);
  }
  try {
    sums_.add(index, std::move(leaf));
    if (adding_ && detail::check_may_block()) {
      reducer_.value().idle().get();
      adding_ = false;
    }
    if (!adding_) {
      sums_.reuse_terms();
    }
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
  const bool is_last = steps == progress_.total_steps;
  const bool saves = setup_.plan.checkpoints() && (steps % schedule_.steps_between_saves() == 0 || is_last);
  const bool meets = saves || steps % progress_.steps_per_epoch == 0 || pace_.value().meets_after(steps);
  message<proto::TakeStep> step;
  step.body.set_interrupted(interrupted_);
  if (trainer_ == 0) {
    const time_point now = setup_.now();
    step.body.set_save(saves);
    // After the last step every trainer has the weights, but only the shards have the rows.
    step.body.set_snapshot(is_last ? !setup_.plan.catalog().tables().empty()
                                   : meets && pace_.value().take_if_due(now));
    push_.set_next_meeting(pace_.value().name_meeting(steps, now));
  }
  const bool brings_state = step.body.save() || step.body.snapshot();
  const std::string state = brings_state && setup_.save_state ? setup_.save_state() : "";

  exchange request{.rows = std::exchange(rows_, {})};
  proto::Push& push = *request.body.mutable_push() = std::exchange(push_, {});
  push.set_id(steps);
  push.set_meet(meets);
  const std::set<int> omitted = omitted_in_step();
  push.mutable_omitted()->Add(omitted.begin(), omitted.end());
  add_settings(push, setup_.layout, step_.index_, std::exchange(changes_, {}), setup_.operators);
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

void training_state::applied(const message<proto::StepTaken>& taken) {
  if (taken.body.has_assignment()) {
    go_to(taken);
  } else {
    note(taken.body.outcome());
    pace_.value().applied(++progress_.steps, taken.body);
  }
  shared_ = taken.body.shared();
  checkpoints_.clear();
  for (const proto::SavedCheckpoint& ended : taken.body.checkpoints()) {
    using outcome = result<std::filesystem::path>;
    checkpoints_.push_back(
        {ended.step(), ended.has_failure() ? outcome{from_proto(ended.failure())} : outcome{ended.folder()}});
  }
}

}  // namespace troupe
