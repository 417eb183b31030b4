#include <troupe/actors/training/trainer/meeting_client.hpp>

namespace troupe {

void meeting_client::attend(const director_actor& director, proto::Meet request,
                            std::optional<message<proto::LoopState>> outline, const step_call& call,
                            on_end done) {
  const bool has_state = !state_.arrays.empty() && state_.body.steps() == request.steps();
  meeting_ = meeting{has_state ? std::nullopt : std::move(outline), call, std::move(done)};
  request.set_node(self_.node().id());
  call_async(self_, director, message<proto::Meet>{std::move(request)}, no_time_limit)
      .then_result(self_, [this](result<message<proto::LoopState>> outcome) {
        meeting_.value().outcome = std::move(outcome);
        end_if_due();
      });
}

void meeting_client::end_if_due() {
  if (meeting_ && meeting_->outcome && meeting_->call) {
    const meeting over = std::exchange(meeting_, std::nullopt).value();
    over.done(over.call.value(), over.outcome.value());
  }
}

void meeting_client::ask_for_state(const deferred<proto::LoopState>& call) {
  if (!meeting_ || !meeting_->wanted) {
    call.reply(state_);
    return;
  }
  asking_.push_back(call);
  if (const std::optional<step_call> waiting = std::exchange(meeting_->call, std::nullopt)) {
    message<proto::StepTaken> question;
    question.body.set_kind(proto::StepTaken::WANTS_STATE);
    waiting->reply(std::move(question));
  }
}

void meeting_client::take_state(const array& bytes, const step_call& call) {
  state_ = meeting_.value().wanted.value();
  state_.arrays.front() = bytes;
  meeting_.value().call = call;
  stop_asking();
  end_if_due();
}

void meeting_client::stop_asking() {
  if (meeting_) {
    meeting_->wanted.reset();
  }
  std::ranges::for_each(std::exchange(asking_, {}), [this](const auto& call) { call.reply(state_); });
}

}  // namespace troupe
