#include <troupe/actors/training/loop/plan.hpp>
#include <troupe/actors/training/trainer/meeting_client.hpp>
#include <troupe/actors/training/trainer/result_keeper.hpp>
#include <troupe/actors/training/trainer/step_sender.hpp>
#include <troupe/actors/training/trainer/stored_state.hpp>
#include <troupe/actors/training/trainer/trainer.hpp>
#include <troupe/messages/schemas/failure.hpp>

#include <functional>
#include <optional>
#include <utility>

namespace troupe {
namespace {

class trainer_state {
public:
  using interface = trainer_actor;
  static constexpr const char* name = "trainer";

  trainer_state(actor_context& self, trainer_setup setup)
      : self_{self},
        setup_{std::move(setup)},
        total_steps_{schedule{setup_.plan}.steps()},
        sender_{self, setup_.weights, [this] { go_on(); }} {}

  interface::behavior_type make_behavior() {
    return {
        [this](const message<proto::StartTraining>&) {
          start(step_call{self_});
          return later<proto::StepTaken>;
        },
        [this](message<proto::TakeStep>& step) {
          take_step(std::move(step), step_call{self_});
          return later<proto::StepTaken>;
        },
        [this](const message<proto::ReadRows>& asked) {
          read_rows(asked, deferred<proto::RowsRead>{self_});
          return later<proto::RowsRead>;
        },
        [this](message<proto::Tally>& own) {
          evaluate(std::move(own), deferred<proto::Tallied>{self_});
          return later<proto::Tallied>;
        },
        [this](message<proto::PullWeights>& asked) {
          pull_weights({{asked.body.spans().begin(), asked.body.spans().end()}, std::move(asked.arrays)},
                       deferred<proto::WeightsPulled>{self_});
          return later<proto::WeightsPulled>;
        },
        [this](const message<proto::Fetch>& asked) { return reply_with(self_, fetch_first(asked.body)); },
        [this](const message<proto::Pause>& order) {
          is_paused_ = true;
          if (order.body.halts()) {
            sender_.halt();
          }
          message<proto::Paused> paused;
          paused.body.set_steps(steps_);
          paused.body.set_summed(sender_.summed());
          return paused;
        },
        [this](message<proto::Assignment>& part) { take(std::move(part)); },
        [this](const message<proto::CallMeeting>& order) {
          meeting_ = order.body.steps();
          is_paused_ = false;
          go_on();
        },
        [this](const message<proto::AskState>&) {
          meetings_.ask_for_state(deferred<proto::LoopState>{self_});
          return later<proto::LoopState>;
        },
        [this](const message<proto::SavedCheckpoint>& saved) { *news_.body.add_checkpoints() = saved.body; },
        [this](const message<proto::AskPresence>&) {
          return message<proto::Presence>{setup_.presence->describe(self_.node().now())};
        },
        [this](const message<proto::EndTraining>& end) {
          meetings_.stop_asking();
          tell_end(end.body);
          last_call_.emplace(self_);
          quit_if_done();
          return later<>;
        }};
  }

private:
  using step_call = meeting_client::step_call;

  /// The loop's call, which waits for a generation or for a pause to end.
  struct waiting_call {
    std::function<void()> go_on;
    std::function<void(const error&)> fail;
  };

  [[nodiscard]] enrolment& part() const { return *setup_.part; }

  void tell_end(proto::EndTraining end) {
    if (is_enrolled_) {
      end.set_node(self_.node().id());
      part().tell(message<proto::EndTraining>{std::move(end)});
    }
  }

  void quit_if_done() {
    if (last_call_ && !is_enrolled_) {
      last_call_->reply();
      self_.quit();
    }
  }

  template <class Reply>
  void when_ready(const deferred<Reply>& call, std::function<void()> work) {
    waiting_ = waiting_call{std::move(work), [call](const error& cause) { call.fail(cause); }};
    go_on();
  }

  /// The same for a trainer that has had no part yet, and may find the run finished.
  void when_admitted(const step_call& call, std::function<void()> work) {
    waiting_ = waiting_call{std::move(work), [this, call](const error& cause) {
                              has_missed_run_ ? take_result(call) : call.fail(cause);
                            }};
    go_on();
  }

  void go_on() {
    if (dismissal_ || sender_.is_ready()) {
      std::ranges::for_each(std::exchange(waiting_pulls_, {}), [](const auto& pull) { pull(); });
    }
    if (waiting_ && dismissal_) {
      std::exchange(waiting_, std::nullopt).value().fail(*dismissal_);
    } else if (waiting_ && sender_.is_ready() && !is_paused_) {
      std::exchange(waiting_, std::nullopt).value().go_on();
    }
  }

  /// An error that is not a loss ends the run.
  template <class Reply>
  step_sender::otherwise or_again(const deferred<Reply>& call, std::function<void()> retry) {
    return {[this, call, retry = std::move(retry)] { when_ready(call, retry); }, or_end(call)};
  }

  template <class Reply>
  std::function<void(const error&)> or_end(const deferred<Reply>& call) {
    return [this, call](const error& cause) {
      proto::EndTraining end;
      *end.mutable_cause() = to_proto(cause);
      tell_end(std::move(end));
      call.fail(dismissal_.value_or(cause));
    };
  }

  [[nodiscard]] future<message<proto::Fetched>> fetch_first(const proto::Fetch& asked) {
    const auto read = [first = setup_.first, asked] {
      message<proto::Fetched> made;
      for (const proto::Elements& part : asked.parts()) {
        made.arrays.push_back(first->read({part.first(), part.end()}));
      }
      return made;
    };
    return setup_.first->is_deferred() ? self_.node().offload(read, offload_start::at_once)
                                       : ready_future<message<proto::Fetched>>(detail::attempt(read));
  }

  [[nodiscard]] proto::Enrol describe() const {
    proto::Enrol request;
    *request.mutable_trainer() = address_of(self_, own_handle<interface>(self_));
    *request.mutable_plan() = setup_.plan;
    request.set_is_late(setup_.others.is_late);
    request.mutable_not_late()->Add(setup_.others.not_late.begin(), setup_.others.not_late.end());
    request.set_first_weights(setup_.first_checksum);
    proto::Enrol::Setup& own = *request.mutable_setup();
    own.set_device(setup_.device);
    own.set_own_device(setup_.own_device);
    own.set_folder(setup_.checkpoints.folder.string());
    own.set_keep(setup_.checkpoints.keep);
    own.mutable_start_from()->set_source(setup_.start_from.source.string());
    own.mutable_start_from()->set_optimizer_state(setup_.start_from.optimizer_state);
    own.mutable_start_from()->set_only_tables(setup_.start_from.only_tables);
    proto::Standing& standing = *request.mutable_standing() = standing_;
    standing.set_steps(steps_);
    standing.set_meeting(meeting_);
    meetings_.describe(standing);
    return request;
  }

  void start(const step_call& call) {
    const auto describe_in_turn = [this, post = self_.mailbox()](std::function<void(proto::Enrol)> enrol) {
      post([this, enrol = std::move(enrol)] {
        is_paused_ = true;  // Until this director has given it an assignment.
        enrol(describe());
      });
    };
    is_enrolled_ = true;
    future_from([&] {
      return part().start(describe_in_turn, setup_.plan.checkpoints());
    }).then_result(self_, [this](const result<void>& outcome) {
      is_enrolled_ = false;
      dismissal_ = outcome ? error{errc::cancelled, "the run has ended"} : outcome.failure();
      has_missed_run_ = outcome && !sender_.shards().is_described();
      // Answers may be on their way: a loop that ends early has had them, and this one is to end there too.
      if (!sender_.is_waiting()) {
        sender_.halt();
      }
      go_on();
      quit_if_done();
    });
    first_call_ = call;
    when_admitted(call, [this, call] { restart(call); });
  }

  /// For a later director.
  void remember(const proto::Assignment& given) {
    if (given.deals_anew()) {
      standing_.clear_slices();
    }
    std::ranges::for_each(given.shares(),
                          [this](const auto& one) { standing_.add_slices(static_cast<int>(one.slice())); });
    *standing_.mutable_last() = given;
    standing_.mutable_last()->clear_shares();
  }

  void take(message<proto::Assignment> part) {
    proto::Assignment& body = part.body;
    const std::optional<step_call> first_call = std::exchange(first_call_, std::nullopt);
    if (body.trainer() < 0) {
      standing_.set_is_told_to_wait(true);
      *news_.body.add_assignments() = body;
      waiting_.reset();
      answer(proto::StepTaken::AGAIN, first_call.value());
      return;
    }
    sender_.turn_to(body.service(), body.trainer(), body.safe_steps());
    is_paused_ = false;
    meeting_ = body.meeting();
    keeps_result_ = body.keeps_result();
    calm_from_ = body.calm_from();
    awaits_step_ = body.awaits_step() && body.trainer() == 0;
    if (body.restarts()) {
      restart_meets_ = body.meets_first() || body.step() == total_steps_;
      // A state at step 0 is given out at the meeting for those that lack one.
      meetings_.restart_after(meeting_number(body.step(), body.step() == 0 && !part.arrays.empty()) -
                              (*restart_meets_ ? 2 : 0));
      steps_ = body.step();
      positions_ = restore_positions(part.arrays);
      meetings_.keep(state_after(steps_, body.shared(), part.arrays));
      news_.body.clear_assignments();
      news_.arrays = part.arrays;
    }
    body.set_is_far(sender_.shards().is_far());
    body.mutable_service()->clear_catalog();
    remember(body);
    *news_.body.add_assignments() = std::move(body);
    go_on();
  }

  [[nodiscard]] static message<proto::LoopState> state_after(std::int64_t steps, const std::string& shared,
                                                             std::vector<array> arrays) {
    message<proto::LoopState> state{{}, std::move(arrays)};
    state.body.set_steps(steps);
    state.body.set_shared(shared);
    return state;
  }

  void answer(proto::StepTaken::Kind kind, const step_call& call) {
    news_.body.set_kind(kind);
    news_.body.set_meeting(meeting_);
    call.reply(std::exchange(news_, {}));
  }

  void restart(const step_call& call) {
    const auto pulled = [this, call](const message<proto::Exchanged>&) {
      const auto give = [this](const step_call& waiting) {
        restart_meets_.reset();
        answer(proto::StepTaken::RESTARTED, waiting);
      };
      proto::Meet request;
      request.set_steps(steps_);
      restart_meets_.value() ? meet(request, std::nullopt, call, give) : give(call);
    };
    sender_.pull_weights({}, pulled, or_again(call, [this, call] { restart(call); }));
  }

  /// Whoever takes it counts as one more trainer, so that it never does the first one's work.
  void keep_own_result() {
    const message<proto::LoopState>& state = meetings_.state();
    message<proto::Assignment> last{{}, state.arrays};
    std::ranges::transform(setup_.weights.arrays, std::back_inserter(last.arrays),
                           [this](const array& span) { return array_copier{self_}.copy_of(span); });
    const proto::Service& service = sender_.shards().service().body;
    last.body.mutable_service()->set_slices(service.slices());
    last.body.mutable_service()->set_trainers(service.trainers() + 1);
    last.body.set_trainer(service.trainers());
    last.body.set_restarts(true);
    last.body.set_step(total_steps_);
    last.body.set_shared(state.body.shared());
    keep_result(self_, part(), std::move(last));
  }

  void take_result(const step_call& call) {
    fetch_result(self_, part())
        .then(self_,
              [this, call](const message<proto::Assignment>& last) {
                const auto weights = last.arrays.end() - std::ssize(setup_.weights.arrays);
                for (auto kept = weights; const array& span : setup_.weights.arrays) {
                  array_copier{self_}.copy(*kept++, span.writable());
                }
                keep_result(self_, part(), last);
                news_ = {{}, {last.arrays.begin(), weights}};
                *news_.body.add_assignments() = last.body;
                answer(proto::StepTaken::RESTARTED, call);
              })
        .then(self_, [] {}, [call](const error& cause) { call.fail(cause); });
  }

  /// Calls `done` when the meeting is over, unless the run has gone back meanwhile.
  void meet(const proto::Meet& request, std::optional<message<proto::LoopState>> outline,
            const step_call& call, const std::function<void(const step_call&)>& done) {
    const bool is_last = request.steps() == total_steps_;
    if (is_last && keeps_result_ && meetings_.state().body.steps() == total_steps_) {
      keep_own_result();
    }
    const auto has_gone_back = [this, before = service_id()] { return before != service_id(); };
    const auto conclude = [=, this](const step_call& waiting, const result<message<proto::LoopState>>& sent) {
      if (!sent) {
        waiting.fail(dismissal_.value_or(sent.failure()));
        return;
      }
      news_.arrays = sent.value().arrays.empty() ? news_.arrays : sent.value().arrays;
      // At the end another trainer's loop may have ended already, and the run with it.
      if (is_last && !has_gone_back()) {
        done(waiting);
      } else {
        when_ready(waiting, [=, this] { has_gone_back() ? restart(waiting) : done(waiting); });
      }
    };
    meetings_.attend(part(), request, setup_.plan.state_on_demand() ? std::move(outline) : std::nullopt, call,
                     conclude);
  }

  [[nodiscard]] std::uint64_t service_id() const {
    return sender_.shards().service().body.generation().service();
  }

  [[nodiscard]] bool is_current(const proto::TakeStep& step) const {
    return step.generation() == sender_.shards().generation();
  }

  [[nodiscard]] bool has_own_optimizer() const { return setup_.plan.catalog().returns_sums(); }

  [[nodiscard]] exchange request_in(message<proto::TakeStep> step) const {
    std::vector<array> targets{step.arrays.end() - (has_own_optimizer() ? 1 : 0), step.arrays.end()};
    message<proto::Exchange> packed{{}, std::move(step.arrays)};
    packed.body.mutable_push()->Swap(step.body.mutable_push());
    exchange request = exchange::from(std::move(packed));
    request.targets = std::move(targets);
    return request;
  }

  /// The loop's first weights become the first trainer's.
  void meet_before_first_step(const step_call& call) {
    proto::Meet request;
    request.set_lacks_state(true);
    meet(request, state_after(0, {}, store_state({}, {}, {})), call, [this](const step_call& waiting) {
      meetings_.keep({});
      answer(proto::StepTaken::APPLIED, waiting);
    });
  }

  void take_step(message<proto::TakeStep> step, const step_call& call) {
    if (comes_early(step.body.push())) {
      const auto done = [call] { call.reply(message<proto::StepTaken>{}); };
      sender_.is_ready() && is_current(step.body) ? sender_.push_early(request_in(std::move(step)), done)
                                                  : done();
      return;
    }
    if (step.body.has_push()) {
      when_ready(call, [this, step = std::move(step), call]() mutable { push(std::move(step), call); });
      return;
    }
    if (step.body.has_state()) {
      meetings_.take_state(step.arrays.at(0), call);
      return;
    }
    if (step.body.lacks_state()) {
      when_ready(call, [this, call] { meet_before_first_step(call); });
      return;
    }
    message<proto::Ready> notice;
    notice.body.set_node(self_.node().id());
    part().tell(std::move(notice));
    when_admitted(call, [this, call] { restart(call); });
  }

  void push(message<proto::TakeStep> step, const step_call& call) {
    const bool only_closes = step.body.push().stage() == proto::Push::CLOSING;
    if (restart_meets_ && only_closes) {  // The loop may still read the weights.
      message<proto::StepTaken> later;
      later.body.set_kind(proto::StepTaken::INTERRUPTED);
      call.reply(std::move(later));
      return;
    }
    if (restart_meets_ || !is_current(step.body)) {
      news_.body.set_discards(sender_.take_discard(step.body.push().number()));
      restart_meets_ ? restart(call) : answer(proto::StepTaken::AGAIN, call);
      return;
    }
    // After an interruption there is a later generation, so only the stage and the generation are looked at.
    message<proto::TakeStep> outline;
    outline.body.set_generation(step.body.generation());
    outline.body.mutable_push()->set_stage(step.body.push().stage());
    outline.body.mutable_push()->set_number(step.body.push().number());
    outline.body.set_ends_step(step.body.ends_step());
    outline.body.set_meets(step.body.meets());
    *outline.body.mutable_expected() = step.body.expected();
    if (step.body.has_state()) {
      outline.arrays = {step.arrays.back()};
    }
    const step_sender::otherwise rest = or_again(call, [this, outline, call] { push(outline, call); });
    const auto on_closed = [this, call](const message<proto::Exchanged>& closed) {
      tell_of(closed.body);
      answer(proto::StepTaken::SAFE, call);
    };
    const auto applied = [this, outline, call](const message<proto::Exchanged>& made) {
      on_applied(outline, made.body, call);
    };
    if (has_own_optimizer()) {
      only_closes ? sender_.fetch_sums(request_in(std::move(step)), on_closed, rest)
                  : applied(sender_.last_sums());
    } else if (only_closes) {
      sender_.close(request_in(std::move(step)), on_closed, rest);
    } else {
      sender_.apply(request_in(std::move(step)), applied, rest);
    }
  }

  void tell_of(const proto::Exchanged& record) {
    *news_.body.mutable_outcome() = record.outcome();
    news_.body.set_shared(record.shared());
    *news_.body.mutable_positions() = record.positions();
    *news_.body.mutable_omitted() = record.omitted();
    *news_.body.mutable_non_finite() = record.non_finite();
  }

  void on_applied(const message<proto::TakeStep>& step, const proto::Exchanged& applied,
                  const step_call& call) {
    if (std::exchange(awaits_step_, false)) {
      std::ignore = part().mention(message<proto::FirstStepApplied>{});
    }
    move_positions(positions_, applied.positions());
    const bool ends_step = step.body.ends_step();
    const std::int64_t steps = ends_step ? step.body.push().number() : steps_;
    const auto state_with = [&](const array& user) {
      return state_after(steps, applied.shared(), store_state(user, applied.outcome(), positions_));
    };
    if (ends_step && !step.arrays.empty()) {
      meetings_.keep(state_with(step.arrays.front()));
    }
    const auto give = [this, applied, steps](const step_call& waiting) {
      if (restart_meets_) {
        restart(waiting);
        return;
      }
      if (setup_.plan.state_on_demand()) {  // It is large.
        meetings_.keep({});
      }
      steps_ = steps;
      tell_of(applied);
      answer(proto::StepTaken::APPLIED, waiting);
    };
    if (ends_step && step.body.meets()) {
      proto::Meet request;
      request.set_steps(steps);
      *request.mutable_expected() = step.body.expected();
      meet(request, state_with({}), call, give);
    } else if (dismissal_) {
      give(call);
    } else {
      when_ready(call, [give, call] { give(call); });
    }
  }

  void evaluate(message<proto::Tally> own, const deferred<proto::Tallied>& call) {
    const auto give_up = [call] {
      message<proto::Tallied> none;
      none.body.set_interrupted(true);
      call.reply(std::move(none));
    };
    const shard_set& shards = sender_.shards();
    if (dismissal_ || !sender_.is_ready() || !news_.body.assignments().empty() || steps_ < calm_from_) {
      give_up();
      return;
    }
    own.body.set_trainer(shards.trainer());
    own.body.set_steps(steps_);
    *own.body.mutable_generation() = shards.service().body.generation();
    call_async(self_, shards.members().front().actor, std::move(own), no_time_limit)
        .then(
            self_, [call](message<proto::Tallied> sums) { call.reply(std::move(sums)); },
            [give_up, fail = or_end(call)](const error& cause) {
              cause.code() == errc::lost_peer ? give_up() : fail(cause);
            });
  }

  void read_rows(const message<proto::ReadRows>& asked, const deferred<proto::RowsRead>& call) {
    if (has_missed_run_) {
      call.fail({errc::cancelled, "the run has ended before this process joined, so it has no rows here"});
      return;
    }
    if (!sender_.shards().is_described()) {  // A newcomer before its first step.
      call.reply(message<proto::RowsRead>{});
      return;
    }
    when_ready(call, [this, asked, call] {
      if (restart_meets_) {
        call.reply(message<proto::RowsRead>{});
        return;
      }
      exchange request{.keys = asked.arrays};
      *request.body.mutable_pull() = asked.body.pull();
      sender_.send(
          std::move(request),
          [call](const message<proto::Exchanged>& rows) { call.reply({{}, rows.arrays}); },
          or_again(call, [this, asked, call] { read_rows(asked, call); }));
    });
  }

  void pull_weights(const weight_spans& wanted, const deferred<proto::WeightsPulled>& call) {
    const auto wait = [this, wanted, call] {
      waiting_pulls_.emplace_back([this, wanted, call] { pull_weights(wanted, call); });
    };
    message<proto::WeightsPulled> none;
    none.body.set_interrupted(true);
    if (dismissal_) {
      call.fail(has_missed_run_ ? error{errc::cancelled, "the run has ended before this process joined"}
                                : *dismissal_);
    } else if (!sender_.shards().is_described() || restart_meets_) {
      call.reply(std::move(none));
    } else if (!sender_.is_ready()) {
      wait();
    } else {
      sender_.pull({}, wanted, [call](const auto&) { call.reply(message<proto::WeightsPulled>{}); },
                   {wait, or_end(call)});
    }
  }

  actor_context& self_;
  trainer_setup setup_;
  std::int64_t total_steps_;
  step_sender sender_;
  std::optional<step_call> first_call_;  // Until there is an assignment.
  std::optional<waiting_call> waiting_;
  std::vector<std::function<void()>> waiting_pulls_;
  bool is_paused_ = false;

  std::int64_t steps_ = 0;  // That the loop has been told of, or that it restarts from.
  stream_positions positions_;
  meeting_client meetings_{self_};
  message<proto::StepTaken> news_;     // What goes to the loop with the next answer.
  std::optional<bool> restart_meets_;  // Set while a restart is due: whether it ends in a meeting.
  std::int64_t meeting_ = 0;
  std::int64_t calm_from_ = 0;
  bool awaits_step_ = false;

  proto::Standing standing_;
  bool is_enrolled_ = false;
  bool keeps_result_ = false;
  bool has_missed_run_ = false;
  std::optional<error> dismissal_;
  std::optional<deferred<>> last_call_;
};

}  // namespace

trainer_actor spawn_trainer(node& home, trainer_setup setup) {
  return spawn<trainer_state>(home, std::move(setup));
}

}  // namespace troupe
