#include <troupe/actors/training/step_saver.hpp>
#include <troupe/messages/fail.hpp>
#include <troupe/messages/failure.hpp>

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

void step_saver::when_idle(std::function<void()> go_on) {
  if (busy_) {
    waiting_ = std::move(go_on);
  } else {
    go_on();
  }
}

void step_saver::start(std::int64_t steps, array user_state) {
  draft_ = keeper_->start_save(steps, steps);
  user_state_ = std::move(user_state);
}

void step_saver::finish(const proto::Outcome& outcome) {
  if (!draft_) {
    return;
  }
  busy_ = true;
  const auto end = [this, step = draft_->step](const result<std::filesystem::path>& saved) {
    proto::StepTaken::Checkpoint& event = *ended_.Add();
    event.set_step(step);
    if (saved) {
      event.set_folder(saved.value().string());
    } else {
      fmt::print(stderr, "troupe: warning: {}\n", saved.failure().what());
      *event.mutable_failure() = to_proto(saved.failure());
    }
    busy_ = false;
    if (waiting_) {
      std::exchange(waiting_, nullptr)();
    }
  };
  keeper_
      ->finish_save(std::exchange(draft_, std::nullopt).value(),
                    {std::exchange(user_state_, {}), store_outcome(outcome)})
      .then(self_, end, end);
}

}  // namespace troupe
