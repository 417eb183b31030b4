#include <troupe/actors/training/trainer/step_saver.hpp>
#include <troupe/messages/schemas/failure.hpp>
#include <troupe/messages/text/fail.hpp>

#include <cstdio>

namespace troupe {

array store_outcome(const proto::Outcome& outcome) {
  return std::vector<double>{outcome.loss(), outcome.weight(), outcome.has_norm() ? outcome.norm() : -1,
                             outcome.skipped() ? 1.0 : 0.0};
}

proto::Outcome restore_outcome(const array& stored) {
  const std::span numbers = stored.values<double>();
  if (numbers.size() != 4) {
    refuse("the checkpoint was not made by a training run");
  }
  proto::Outcome outcome;
  outcome.set_loss(numbers[0]);
  outcome.set_weight(numbers[1]);
  if (numbers[2] != -1) {
    outcome.set_norm(numbers[2]);
  }
  outcome.set_skipped(numbers[3] != 0);
  return outcome;
}

void step_saver::go_on_if_free() {
  if (waiting_ && !(needs_disk_ && saving_) && !(needs_memory_ && copying_)) {
    std::exchange(waiting_, nullptr)();
  }
}

void step_saver::when_free(bool disk, bool memory, std::function<void()> go_on) {
  needs_disk_ = disk;
  needs_memory_ = memory;
  waiting_ = std::move(go_on);
  go_on_if_free();
}

void step_saver::start(const proto::TakeStep& step, array user_state) {
  step_ = step.push().id();
  user_state_ = std::move(user_state);
  draft_.reset();
  captured_ = {};
  if (step.save()) {
    draft_ = checkpoint_writer::start_save(*shards_, folder_, step_, step_);
  }
  if (step.snapshot() && !copying_) {
    proto::Capture order;
    order.set_step(step_);
    order.set_after_push(step_);
    captured_ = shards_->capture(order);
  }
}

void step_saver::finish(std::int64_t steps, const proto::Outcome& outcome) {
  if (steps != std::exchange(step_, 0)) {
    return;
  }
  const std::vector state{std::exchange(user_state_, {}), store_outcome(outcome)};
  const std::int64_t generation = shards_->service().body.generation();
  if (captured_.valid()) {
    message<proto::SnapshotTaken> taken{{}, state};
    taken.body.set_generation(generation);
    taken.body.set_step(steps);
    commit(std::move(taken));
  }
  if (draft_) {
    message<proto::DraftWritten> written{{}, state};
    written.body.set_generation(generation);
    written.body.set_step(steps);
    written.body.set_folder(draft_->folder.string());
    publish(std::move(draft_->written), std::move(written));
  }
}

void step_saver::commit(message<proto::SnapshotTaken> taken) {
  copying_ = true;
  const auto end = [this, generation = taken.body.generation()](const auto&... failure) {
    copying_ = false;
    (on_failure_(generation, failure), ...);
    go_on_if_free();
  };
  captured_
      .then([&home = self_.node(), director = director_, taken = std::move(taken)](std::int64_t /*version*/) {
        return call_async(home, director, taken, no_time_limit);
      })
      .then(self_, end, end);
}

void step_saver::publish(future<std::vector<proto::Saved>> files, message<proto::DraftWritten> written) {
  saving_ = true;
  const std::int64_t generation = written.body.generation();
  const auto describe = [written =
                             std::move(written)](const result<std::vector<proto::Saved>>& parts) mutable {
    if (parts) {
      written.body.mutable_shards()->Add(parts.value().begin(), parts.value().end());
    } else {
      *written.body.mutable_failure() = to_proto(parts.failure());
    }
    return std::move(written);
  };
  files.then_result(describe)
      .then([&home = self_.node(), director = director_](message<proto::DraftWritten> request) {
        return call_async(home, director, std::move(request), no_time_limit);
      })
      .then(
          self_,
          [this](const message<proto::SavedCheckpoint>& saved) {
            saving_ = false;
            if (saved.body.has_failure() || !saved.body.folder().empty()) {
              *ended_.Add() = saved.body;
            }
            go_on_if_free();
          },
          [this, generation](const error& failure) {
            saving_ = false;
            on_failure_(generation, failure);
            go_on_if_free();
          });
}

}  // namespace troupe
