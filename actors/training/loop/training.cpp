#include <troupe/actors/training/loop/training_client.hpp>
#include <troupe/messages/schemas/failure.hpp>

namespace troupe {

void end_run(node& home, const trainer_actor& trainer, const result<void>& outcome, bool awaits_save) {
  future<void> ended;
  {
    const node_lock lock{home};
    message<proto::EndTraining> end;
    if (!outcome) {
      *end.body.mutable_cause() = to_proto(outcome.failure());
    }
    ended = call_async(home, trainer, std::move(end), no_time_limit);
  }
  if (awaits_save && detail::check_may_block()) {
    std::ignore =
        detail::attempt([&] { ended.get(); });  // A simulation ends the wait if it crashes the node.
  } else {
    home.stay_until(std::move(ended));
  }
}

training::~training() {
  if (!client_) {
    return;
  }
  const training_progress& reached = progress();
  const bool threw = std::uncaught_exceptions() > 0;
  end_run(
      *client_->home, client_->trainer,
      reached.steps == reached.total_steps && client_->state.is_admitted()
          ? result<void>{}
          : make_error(threw ? errc::exception : errc::cancelled,
                       "the trainer on rank {} has gone: its loop {} after {} of {} steps",
                       client_->home->rank(), threw ? "threw" : "ended", reached.steps, reached.total_steps),
      reached.steps < reached.total_steps && client_->state.given().plan.checkpoints());
}

training_step* training::next() {
  training_state& state = client_->state;
  const std::int64_t steps = progress().steps;
  detail::block_on([&] { return client::apply_step(client_); });
  while (true) {
    // The state is made outside `block_on`, on the user's thread. If that throws, the run is over.
    client_->now = state.is_asked_for_state() ? client::phase::failed : client_->now.load();
    const std::optional<message<proto::TakeStep>> request =
        state.is_asked_for_state() ? state.state_request() : state.entering_request();
    if (!request) {
      return client_->open_step(steps);
    }
    detail::block_on([&] { return client::send_and_take(client_, *request); });
  }
}

future<training_step*> training::next_async() {
  return future_from([&] {
    if (client_->state.given().plan.state_on_demand()) {
      refuse("a run with its own optimizer, or with state on demand, needs the blocking `next`");
    }
    const std::int64_t steps = progress().steps;
    future<void> applied = client::apply_step(client_);
    return applied.then_result([self = client_, steps](const result<void>& outcome) {
      outcome.value();
      return self->open_step(steps);
    });
  });
}

bool training::interrupted() const {
  return client_->state.interrupted();
}

const std::vector<saved_checkpoint>& training::checkpoints() const {
  return client_->state.checkpoints();
}

const std::vector<std::string>& training::unmatched() const {
  return client_->state.unmatched();
}

const std::string& training::shared() const {
  return client_->state.shared();
}

std::vector<slice_plan> training::upcoming(std::int64_t step) const {
  return client_->state.slices_for(step);
}

std::span<const float> training::weights() const {
  return client_->state.weights();
}

array_view training::weight(std::string_view parameter) const {
  return client_->state.weight(parameter);
}

const training_progress& training::progress() const {
  return client_->state.progress();
}

int training::trainer() const {
  return client_->state.trainer();
}

int training::trainers() const {
  return client_->state.trainers();
}

}  // namespace troupe
