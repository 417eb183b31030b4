#include <troupe/actors/parameters/shard/optimizer.hpp>
#include <troupe/actors/training/loop/training_state.hpp>
#include <troupe/actors/training/trainer/stored_state.hpp>
#include <troupe/messages/arrays/array_sharing.hpp>
#include <troupe/messages/schemas/failure.hpp>
#include <troupe/messages/text/fail.hpp>

#include <algorithm>
#include <numeric>

namespace troupe {
namespace {

/// The first trainer keeps its state at any step at which that takes no more than this share of its time, so
/// that a run which has to stop at once can mostly write a checkpoint.
constexpr int state_time_divisor = 100;

}  // namespace

training_state::training_state(setup given, const message<proto::StepTaken>& started)
    : setup_{std::move(given)},
      schedule_{setup_.plan},
      mode_{consistency_of(setup_.plan.catalog())},
      progress_{.total_steps = schedule_.steps(),
                .steps_per_epoch = schedule_.steps_per_epoch(),
                .slices = setup_.plan.slices()} {
  step_.slices_.reserve(schedule_.slices_in(0));  // So that adding some moves none, unless they come again.
  if (setup_.layout.wire().shards_weights()) {
    const auto send = [this](exchange term) { return setup_.send_early(request_from(std::move(term))); };
    terms_.emplace(setup_, gradients_, term_stream::setup{setup_.take_room_for_term, send});
  }
  std::ignore = take(started);
  admitted_.clear();
}

void training_state::take(const proto::Assignment& part) {
  const proto::Service& service = part.service();
  generation_ = service.generation().number();
  trainer_ = part.trainer();
  trainers_ = service.trainers();
  known_trainers_.insert(part.trainer_nodes().begin(), part.trainer_nodes().end());
  commits_steps_ = service.commits_steps();
  keeps_result_ = part.keeps_result();
  unmatched_.assign(part.unmatched().begin(), part.unmatched().end());
  replay_until_ = part.replay_until();
  watched_until_ = part.watched_until();
  book_.take(part);
  if (!part.restarts()) {
    admitted_.insert(admitted_.end(), part.admitted().begin(), part.admitted().end());
  }
  // On a GPU it would have to wait for the loop's stream, which stalls the backward pass. Within a host
  // nothing is sent, and summing beside the pass is slower than after it.
  if (!commits_steps_ || (!terms_ && (!part.is_far() || setup_.gpu))) {
    early_pieces_.reset();
  } else if (!early_pieces_ || part.restarts()) {
    proto::Service whole = service;
    *whole.mutable_catalog() = setup_.plan.catalog();
    early_pieces_.emplace(whole);
  }
}

void training_state::restart(const message<proto::StepTaken>& taken) {
  if (taken.arrays.empty() && has_begun_ && setup_.plan.state_on_demand() && !has_own_optimizer()) {
    fail(errc::lost_peer,
         "every copy of a part of the weights is gone, and there is no checkpoint to go back to");
  }
  const proto::Assignment& part = taken.body.assignments(0);
  progress_.steps = part.step();
  note(restore_outcome(taken.arrays));
  positions_ = restore_positions(taken.arrays);
  stored_state_ = taken.arrays.empty() ? first_state_ : taken.arrays.front();
  lacks_state_ = has_own_optimizer() && taken.arrays.empty() && progress_.total_steps > 0;
  shared_ = part.shared();
  seal_.reset();
  is_discarded_ = false;
  expected_.clear();
}

training_state::turn training_state::take(const message<proto::StepTaken>& taken) {
  const proto::StepTaken& body = taken.body;
  is_asked_for_state_ = body.kind() == proto::StepTaken::WANTS_STATE;
  if (is_asked_for_state_) {
    return turn::go_on;
  }
  if (body.kind() == proto::StepTaken::INTERRUPTED) {
    is_closed_ = true;
    if (has_own_optimizer()) {
      interrupt();
      sums_ = {.gradients = gradients_.memory_for_sums(),
               .omitted = std::vector<int>(setup_.layout.parameters())};
      std::iota(sums_->omitted.begin(), sums_->omitted.end(), 0);
    }
    return turn::go_on;
  }
  const bool has_ended_step = body.kind() == proto::StepTaken::APPLIED && !book_.owes_by(progress_.steps);
  std::ranges::for_each(body.assignments(), [this](const proto::Assignment& part) { take(part); });
  meeting_ = body.meeting();
  for (const proto::SavedCheckpoint& ended : body.checkpoints()) {
    using outcome = result<std::filesystem::path>;
    unreported_.push_back(
        {ended.step(), ended.has_failure() ? outcome{from_proto(ended.failure())} : outcome{ended.folder()}});
  }
  switch (body.kind()) {
    case proto::StepTaken::AGAIN:
      return is_sync() && draw_after_loss(body.discards()) ? turn::go_on : turn::ask_again;
    case proto::StepTaken::SAFE:
      is_closed_ = true;
      closed_in_ = generation_;
      has_news_to_share_ = false;
      sharing_ = body.shared();
      if (has_own_optimizer()) {
        sums_ = {
            gradients_.memory_for_sums(),
            body.outcome().loss(),
            body.outcome().weight(),
            {body.omitted().begin(), body.omitted().end()},
            body.non_finite().empty() ? std::nullopt : std::optional{std::ranges::min(body.non_finite())},
            body.outcome().skipped()};
      }
      break;
    case proto::StepTaken::APPLIED:
      if (!seal_) {  // The meeting before the first step.
        stored_state_ = taken.arrays.empty() ? stored_state_ : taken.arrays.front();
        break;
      }
      seal_.value().outcome = seal_->outcome.value_or(body.outcome());
      if (has_ended_step) {
        note(std::exchange(seal_, std::nullopt).value().outcome.value());
        ++progress_.steps;
        shared_ = body.shared();
      }
      break;
    default:
      restart(taken);
  }
  move_positions(positions_, body.positions());
  return turn::go_on;
}

bool training_state::draw_after_loss(bool discards) {
  if (!book_.owes_by(progress_.steps) && (!discards || streams_.empty())) {
    return false;
  }
  if (is_open_) {
    std::vector<int> indices = book_.draw(progress_.steps);
    if (discards) {
      std::ranges::copy(std::exchange(streams_, {}), std::back_inserter(indices));
      std::ranges::sort(indices);
      start_gradients(step_.index_);
    }
    add_slices(indices);
  }
  is_discarded_ = discards && !is_open_;
  return true;
}

std::optional<message<proto::TakeStep>> training_state::entering_request() {
  if (is_admitted() && !lacks_state_) {
    return std::nullopt;
  }
  message<proto::TakeStep> request;
  request.body.set_lacks_state(std::exchange(lacks_state_, false));
  return request;
}

message<proto::TakeStep> training_state::state_request() const {
  const auto bytes = std::make_shared<std::string>(setup_.save_state());
  message<proto::TakeStep> request{{}, {array::adopt(*bytes, bytes)}};
  request.body.set_has_state(true);
  return request;
}

void training_state::check_has_weights() const {
  if (has_own_optimizer() || terms_) {
    fail(errc::invalid_state, "{}",
         terms_ ? "the weights are sharded, so pull those that are needed"
                : "a loop with its own optimizer keeps the weights itself");
  }
}

std::span<const float> training_state::weights() const {
  check_has_weights();
  const std::vector<array>& spans = setup_.weights.arrays;
  if (std::ranges::any_of(spans, [](const array& one) { return one.type() != element_type::float32; })) {
    refuse("some weights have 16 bits, so ask for each parameter's by name");
  }
  return spans.empty() ? std::span<const float>{} : spans.front().values<float>();
}

array_view training_state::weight(std::string_view parameter) const {
  check_has_weights();
  return setup_.weights.part(setup_.layout, setup_.layout.parameter_named(parameter));
}

const step_sums& training_state::sums() const {
  if (!sums_) {
    fail(errc::invalid_state, "step {}: {}", step_.index_,
         has_own_optimizer() ? "the sums come when a loop over the slices has reached their end"
                             : "only a loop with its own optimizer gets the sums");
  }
  return *sums_;
}

void training_state::check_may_send(std::string_view what, std::size_t bytes, std::int64_t parts) const {
  const std::size_t most = (std::size_t{32} << 20U) / parts;  // They ride in a message's Protobuf part.
  if (!is_sync() || bytes > most) {
    refuse("{} can have up to {} bytes, and only under sync; these are {}", what, most, bytes);
  }
}

void training_state::expect(std::span<const std::uint64_t> nodes) {
  std::ranges::copy_if(nodes, std::back_inserter(expected_),
                       [this](std::uint64_t node) { return !known_trainers_.contains(node); });
}

void training_state::begin() {
  if (!std::exchange(has_begun_, true) && setup_.save_state && !setup_.plan.state_on_demand()) {
    first_state_ = array::copy_of(setup_.save_state());
  }
}

void training_state::announce_slice() {
  if (progress_.steps < watched_until_) {
    const auto next = std::ranges::find(step_.slices_, false, &slice::reported_);
    const std::int64_t index = next != step_.slices_.end() ? next->index() : -1;
    if (std::exchange(announced_, index) != index) {
      future<void> heard = setup_.announce(step_.index_, index);
      // Near the step of the last loss, wait until the director knows which slice we start, so that it can
      // blame the right one if we crash. An event-driven loop may not block, and skips the wait.
      if (index >= 0 && watched_until_ - progress_.steps <= 4) {
        std::ignore = heard.get_result();
      }
    }
  }
}

void training_state::start_gradients(std::int64_t step) {
  gradients_.start(schedule_.slices_in(step));
  if (terms_) {
    terms_->start(early_pieces_.value(), schedule_.slices_in(step));
  }
}

void training_state::add_slices(const std::vector<int>& indices) {
  ++draws_;
  streams_.insert(streams_.end(), indices.begin(), indices.end());
  for (slice_plan& plan : schedule_.slices_for(step_.index_, indices)) {
    step_.slices_.push_back({*this, std::move(plan)});
    ++unreported_slices_;
  }
}

training_step* training_state::open_step() {
  if (stored_state_ && setup_.load_state) {
    const std::span bytes = stored_state_->values<char>();
    setup_.load_state({bytes.data(), bytes.size()});
  }
  stored_state_.reset();
  checkpoints_ = std::exchange(unreported_, {});
  is_interrupted_ = is_closed_ = false;
  step_.slices_.clear();
  const std::vector<int> last_slices = std::exchange(streams_, {});
  sums_.reset();
  closed_in_.reset();
  if (progress_.steps == progress_.total_steps) {
    gradients_.release_pages();
    return nullptr;
  }
  const bool starts_anew = std::exchange(is_discarded_, false);
  slice_book::lot due = seal_ && !starts_anew ? book_.draw_oldest()
                                              : slice_book::lot{progress_.steps, book_.draw(progress_.steps)};
  if (starts_anew) {
    due.slices.insert(due.slices.end(), last_slices.begin(), last_slices.end());
    std::ranges::sort(due.slices);
  }
  step_.index_ = due.step;
  step_.is_replay_ = seal_ || due.step < replay_until_;
  add_slices(due.slices);
  if (seal_) {  // No step has been applied, so a loop that counts after each call of `next` has nothing to
                // count.
    note({});
    shared_.clear();
  } else {
    sharing_.clear();
    has_news_to_share_ = false;
  }
  if (!seal_ || !is_sync() || starts_anew) {
    start_gradients(due.step);
  }
  is_open_ = true;
  return &step_;
}

bool training_state::has_slice_at(std::ptrdiff_t position) {
  const auto has_it = [&] { return position < std::ssize(step_.slices_); };
  while (!has_it() && is_open_ && commits_steps_ && !is_closed_ && !gradients_.is_adding() &&
         unreported_slices_ == 0 && detail::check_may_block()) {
    const std::int64_t before = draws_;
    close_step();
    announce_slice();
    is_closed_ = is_closed_ || draws_ == before;  // It has failed, as `next` will say.
  }
  return has_it();
}

std::int64_t training_state::samples_in_step() const {
  std::int64_t count = 0;
  for (const slice& part : step_.slices_) {
    count += std::ssize(part.samples());
  }
  return count;
}

void training_state::adjust(group_settings changes) {
  if (sums_ && !setup_.layout.wire().tables().empty()) {
    fail(errc::invalid_state, "step {}: the tables are updated already; adjust before the slices end",
         step_.index_);
  }
  check_change(setup_.layout, step_.index_, changes, setup_.operators);
  changes_.push_back(std::move(changes));
}

void training_state::share(std::string bytes) {
  check_may_send("what a step shares", bytes.size(), 1);
  sharing_ = std::move(bytes);
  has_news_to_share_ = true;
}

void training_state::send_early(std::int64_t index, const array& buffer, int parameter) {
  if (std::optional<exchange> push =
          gradients_.finish_parameter(early_pieces_.value(), index, buffer, parameter)) {
    std::ignore = setup_.send_early(request_from(std::move(*push)));
  }
}

std::optional<array> training_state::state_if_due(bool meets) {
  if (!setup_.save_state) {
    return meets || trainer_ == 0 ? std::optional{array::copy_of(std::string{})} : std::nullopt;
  }
  if (setup_.plan.state_on_demand()) {
    const bool is_result = keeps_result_ && progress_.steps + 1 == progress_.total_steps;
    return is_result ? std::optional{state_request().arrays.front()} : std::nullopt;
  }
  const time_point start = setup_.now();
  // At a meeting any trainer may have to stand in for the first.
  if (!meets && (trainer_ != 0 || !setup_.plan.checkpoints() || start < state_due_)) {
    return std::nullopt;
  }
  array state = array::copy_of(setup_.save_state());
  state_due_ = start + ((setup_.now() - start) * state_time_divisor);
  return state;
}

void training_state::finish_step() {
  if (const auto forgotten = std::ranges::find(step_.slices_, false, &slice::reported_);
      forgotten != step_.slices_.end()) {
    fail(errc::invalid_state, "step {}: slice {} has not been reported", step_.index_, forgotten->index());
  }
  if (has_own_optimizer()) {
    std::ignore = sums();
  }
  gradients_.wait_for_stream();
  if (!seal_) {
    const std::int64_t steps = progress_.steps + 1;
    const bool saves = setup_.plan.checkpoints() && steps % schedule_.steps_between_saves() == 0;
    const bool meets = saves || steps == progress_.total_steps || steps == meeting_ || !expected_.empty();
    std::optional<array> state = state_if_due(meets);
    seal_ = seal{std::move(changes_), std::move(state), meets, std::exchange(expected_, {})};
  } else {  // The slices that were left may have added to the state, and without sync are an update of their
            // own.
    seal_->state = seal_->state ? state_if_due(true) : std::nullopt;
    seal_->changes = changes_.empty() || is_sync() ? seal_->changes : changes_;
  }
  changes_.clear();
  is_open_ = false;
}

message<proto::TakeStep> training_state::request_from(exchange push) {
  proto::Push& body = *push.body.mutable_push();
  body.set_number(step_.index_ + 1);
  is_sync() ? body.add_streams(0) : body.mutable_streams()->Add(streams_.begin(), streams_.end());
  message<proto::Exchange> packed = std::move(push).pack();
  message<proto::TakeStep> step{{}, std::move(packed.arrays)};
  step.body.mutable_push()->Swap(packed.body.mutable_push());
  step.body.set_generation(generation_);
  if (has_own_optimizer() && step.body.push().stage() != proto::Push::WHOLE) {
    step.arrays.push_back(array_sharing::lend(gradients_.memory_for_sums()));
  }
  return step;
}

message<proto::TakeStep> training_state::closing_request() {
  exchange push = gradients_.whole_push();
  push.body.mutable_push()->set_stage(proto::Push::CLOSING);
  message<proto::TakeStep> step = request_from(std::move(push));
  if (trainer_ == 0 && !sharing_.empty()) {
    step.body.mutable_push()->set_shared(sharing_);
  }
  if (has_own_optimizer() && !setup_.layout.wire().tables().empty()) {  // The tables' update follows at once.
    add_settings(*step.body.mutable_push(), setup_.layout, step_.index_, changes_, setup_.operators);
  }
  return step;
}

message<proto::TakeStep> training_state::applying_request() {
  const seal& sealed = seal_.value();
  // The shards have the gradients of a step that is closed, unless there has been a loss since.
  const bool is_safe = has_own_optimizer() || closed_in_ == generation_;
  message<proto::TakeStep> step = request_from(is_safe ? exchange{} : gradients_.whole_push());
  proto::Push& push = *step.body.mutable_push();
  add_settings(push, setup_.layout, step_.index_, sealed.changes, setup_.operators);
  if (trainer_ == 0 && has_news_to_share_) {
    push.set_shared(sharing_);
  }
  // Only a trainer that owes no more slices may wait for the others, or they would wait for each other.
  step.body.set_ends_step(!book_.owes_by(progress_.steps));
  if (const bool waits_for_all = sealed.meets || (progress_.steps + 1) % progress_.steps_per_epoch == 0;
      !is_sync() && step.body.ends_step() && (waits_for_all || mode_ != consistency::async())) {
    push.set_lead(waits_for_all ? 0 : mode_.lag());
  }
  step.body.set_meets(sealed.meets);
  step.body.mutable_expected()->Add(sealed.expected.begin(), sealed.expected.end());
  step.body.set_has_state(sealed.state.has_value());
  if (sealed.state) {
    step.arrays.push_back(*sealed.state);
  }
  return step;
}

void training_state::note(const proto::Outcome& outcome) {
  progress_.loss_sum = outcome.loss();
  progress_.weight = outcome.weight();
  progress_.norm = outcome.has_norm() ? std::optional{outcome.norm()} : std::nullopt;
  progress_.skipped = outcome.skipped();
}

}  // namespace troupe
