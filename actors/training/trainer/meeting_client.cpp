#include <troupe/actors/training/trainer/meeting_client.hpp>

namespace troupe {

void meeting_client::attend(enrolment& part, proto::Meet request,
                            std::optional<message<proto::LoopState>> outline, const step_call& call,
                            on_end done) {
  const bool has_state = !state_.arrays.empty() && state_.body.steps() == request.steps();
  meeting_ = meeting{has_state ? std::nullopt : std::move(outline), call, std::move(done)};
  request.set_node(self_.node().id());
  part.meet(request).then_result(self_,
                                 [this, number = meeting_number(request.steps(), request.lacks_state())](
                                     result<message<proto::LoopState>> outcome) {
                                   passed_ = outcome && !meeting_.value().has_gone_back ? number : passed_;
                                   meeting_.value().outcome = std::move(outcome);
                                   end_if_due();
                                 });
}

void meeting_client::restart_after(std::int64_t number) {
  passed_ = number;
  if (meeting_) {
    meeting_->has_gone_back = true;
  }
}

void meeting_client::describe(proto::Standing& standing) const {
  standing.set_passed(passed_);
  standing.set_has_gone_back(meeting_ && meeting_->has_gone_back);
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
