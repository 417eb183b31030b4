#include <troupe/actors/recovery/image.hpp>
#include <troupe/actors/training/loop/plan.hpp>
#include <troupe/actors/training/trainer/enrolment.hpp>
#include <troupe/actors/training/trainer/step_saver.hpp>
#include <troupe/actors/training/trainer/trainer.hpp>
#include <troupe/messages/schemas/failure.hpp>
#include <troupe/runtime/links/data_plane.hpp>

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
      : self_{self}, setup_{std::move(setup)}, total_steps_{schedule{setup_.plan}.steps()} {
    report_.set_node(self_.node().id());
    report_.set_handled(-1);
  }

  interface::behavior_type make_behavior() {
    return {[this](const message<proto::StartTraining>&) {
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
            [this](const message<proto::Fetch>& asked) {
              const range wanted{asked.body.first(), asked.body.end()};
              const array part =
                  array_copier{self_}.copy_of(wanted.of(setup_.weights, {0, setup_.weights.size()}));
              return image{.pieces = {{wanted.first, {part}}}}.pack();
            },
            [this](const message<proto::Hurry>&) { hurry_ = true; },
            [this](const message<proto::EndTraining>& end) {
              tell_end(end.body);
              last_call_.emplace(self_);
              quit_if_done();
              return later<>;
            }};
  }

private:
  using step_call = deferred<proto::StepTaken>;

  [[nodiscard]] const director_actor& director() const { return *setup_.director; }
  [[nodiscard]] std::int64_t generation() const { return report_.generation(); }

  void tell_end(proto::EndTraining end) {
    if (enrolled_) {
      end.set_node(self_.node().id());
      end.set_steps(report_.reached());
      send(self_, director(), message<proto::EndTraining>{std::move(end)});
    }
  }

  void quit_if_done() {
    if (last_call_ && !enrolled_) {
      last_call_->reply();
      self_.quit();
    }
  }

  /// Returns whether the error only means that this generation is over. Else it ends the run.
  bool take_failure(const error& cause) {
    disturbed_ = true;
    if (cause.code() != errc::lost_peer) {
      proto::EndTraining end;
      *end.mutable_cause() = to_proto(cause);
      tell_end(std::move(end));
    }
    return cause.code() == errc::lost_peer;
  }

  template <class Reply>
  std::function<void(const error&)> on_loss(const deferred<Reply>& call, std::function<void()> go_on) {
    return [this, call, go_on = std::move(go_on)](const error& cause) {
      take_failure(cause) ? go_on() : call.fail(cause);
    };
  }

  std::function<void(const error&)> or_resume(const step_call& call) {
    return on_loss(call, [this, call] { resume(call); });
  }

  [[nodiscard]] proto::Enrol enrolment() const {
    proto::Enrol request;
    *request.mutable_trainer() = address_of(self_, own_handle<interface>(self_));
    *request.mutable_plan() = setup_.plan;
    const array first =
        array_view{setup_.weights}.on_gpu() ? array_copier{self_}.copy_of(setup_.weights) : setup_.weights;
    request.set_first_weights(checksum_of(first.bytes()));
    proto::Enrol::Setup& own = *request.mutable_setup();
    own.set_device(setup_.device);
    own.set_own_device(setup_.own_device);
    own.set_folder(setup_.checkpoints.folder.string());
    own.set_keep(setup_.checkpoints.keep);
    return request;
  }

  void start(const step_call& call) {
    const auto join = [this, call](const director_actor& found) {
      *setup_.director = found;
      saver_.emplace(self_, shards_, found, [this](std::int64_t failed_in, const error& cause) {
        std::ignore = failed_in == generation() && take_failure(cause);
      });
      const auto dismissed = [this](const auto&... cause) {
        enrolled_ = false;
        disturbed_ = true;
        (dismissal_.emplace(cause), ...);
        quit_if_done();
      };
      enrolled_ = true;
      enrol(self_, found, enrolment()).then(self_, dismissed, dismissed);
      resume(call);
    };
    find_next_director(self_).then(self_, join, [call](const error& cause) { call.fail(cause); });
  }

  /// Waits for a later generation, and turns to it.
  template <class Reply>
  void reassign(const deferred<Reply>& call, std::function<void(const message<proto::Assignment>&)> go_on) {
    call_async(self_, director(), message<proto::Resume>{report_}, no_time_limit)
        .then(
            self_,
            [this, go_on = std::move(go_on)](const message<proto::Assignment>& part) {
              report_.set_generation(part.body.service().generation());
              shards_->move_to({part.body.service()}, part.body.trainer());
              saver_.value().use_folder(part.body.folder());
              go_on(part);
            },
            [this, call](const error& cause) { call.fail(dismissal_.value_or(cause)); });
  }

  void resume(const step_call& call) {
    saver_.value().abandon();
    reassign(call, [this, call, is_first = generation() == 0](const message<proto::Assignment>& part) {
      disturbed_ = hurry_ = false;
      if (!is_first) {  // A shard that was dropped while it wrote the weights goes on with that if it wakes.
        data_plane::of(self_).segments().renew(setup_.weights.bytes());
      }
      message<proto::StepTaken> taken{{}, part.arrays};
      *taken.body.mutable_assignment() = part.body;
      *taken.body.mutable_checkpoints() = part.body.checkpoints();
      fetch_weights({}).then(
          self_,
          [this, call, taken](const message<proto::Exchanged>& answer) {
            take_weights(answer);
            // A trainer that ended at once, or pushed under async, would disturb those who are still
            // fetching.
            tally({{}, {array::zeros({element_type::float64, {0, 0}})}})
                .then(
                    self_,
                    [this, call, taken](const auto&) {
                      conclude(taken.body.assignment().service().first_step(), taken, call);
                    },
                    or_resume(call));
          },
          or_resume(call));
    });
  }

  future<message<proto::Exchanged>> fetch_weights(exchange request) {
    if (const int parameters = shards_->contents()->parameters(); parameters > 0) {
      request.body.mutable_pull()->add_spans()->set_end(parameters);
      request.body.mutable_pull()->set_in_place(true);
      request.targets = {setup_.weights};
    }
    return shards_->send(std::move(request));
  }

  void take_weights(const message<proto::Exchanged>& answer) const {
    if (!answer.arrays.empty() && answer.arrays.front().bytes().data() != setup_.weights.bytes().data()) {
      array_view{answer.arrays.front()}.copy_to(setup_.weights.writable());
    }
  }

  future<message<proto::Tallied>> tally(message<proto::Tally> own) {
    own.body.set_trainer(shards_->trainer());
    own.body.set_service(shards_->service().body.id());
    return call_async(self_, shards_->members().front().actor, std::move(own));
  }

  void evaluate(message<proto::Tally> own, const deferred<proto::Tallied>& call) {
    const auto give_up = [call] {
      message<proto::Tallied> none;
      none.body.set_interrupted(true);
      call.reply(std::move(none));
    };
    if (disturbed_) {
      give_up();
      return;
    }
    tally(std::move(own))
        .then(
            self_, [call](message<proto::Tallied> sums) { call.reply(std::move(sums)); },
            on_loss(call, give_up));
  }

  void read_rows(const message<proto::ReadRows>& asked, const deferred<proto::RowsRead>& call) {
    if (disturbed_ && !finished_) {
      call.reply(message<proto::RowsRead>{});
      return;
    }
    const auto again = [this, asked, call] {
      // The last step has a snapshot of its own, so after it every generation has the same rows.
      finished_ ? reassign(call, [this, asked, call](const auto&) { read_rows(asked, call); })
                : read_rows(asked, call);
    };
    exchange request{.keys = asked.arrays.at(0)};
    request.body.mutable_pull()->set_table(asked.body.table());
    shards_->send(std::move(request))
        .then(
            self_, [call](const message<proto::Exchanged>& rows) { call.reply({{}, rows.arrays}); },
            on_loss(call, again));
  }

  void take_step(message<proto::TakeStep> step, const step_call& call) {
    const std::int64_t steps = step.body.push().id();
    report_.set_handled(shards_->trainer() > 0 ? -1 : steps - (step.body.interrupted() ? 1 : 0));
    if (!step.body.save() && !step.body.snapshot()) {
      push(std::move(step), call);
      return;
    }
    saver_.value().when_free(step.body.save(), steps == total_steps_, [this, step, call]() mutable {
      if (!disturbed_) {
        saver_.value().start(step.body, step.arrays.back());
      }
      step.arrays.pop_back();
      push(std::move(step), call);
    });
  }

  void push(message<proto::TakeStep> step, const step_call& call) {
    if (disturbed_) {
      resume(call);
      return;
    }
    const std::int64_t steps = step.body.push().id();
    for (const array& lent : step.arrays) {  // A lost shard may have been left with a buffer of gradients.
      array_view{lent}.on_gpu() ? void() : data_plane::of(self_).segments().renew_if_retired(lent.bytes());
    }
    message<proto::Exchange> packed{{}, std::move(step.arrays)};
    packed.body.mutable_push()->Swap(step.body.mutable_push());
    const auto applied = [this, call, steps](const message<proto::Exchanged>& answer) {
      take_weights(answer);
      saver_.value().finish(steps, answer.body.outcome());
      if (shards_->trainer() == 0 && steps == shards_->service().body.first_step() + 1) {
        message<proto::FirstStepApplied> notice;
        notice.body.set_generation(generation());
        send(self_, director(), std::move(notice));
      }
      message<proto::StepTaken> taken;
      *taken.body.mutable_outcome() = answer.body.outcome();
      taken.body.set_next_meeting(answer.body.next_meeting());
      taken.body.set_hurry(hurry_);
      taken.body.set_shared(answer.body.shared());
      conclude(steps, std::move(taken), call);
    };
    fetch_weights(exchange::from(std::move(packed))).then(self_, applied, or_resume(call));
  }

  /// Gives the loop the weights after that many steps. After the last, it first waits for all to have them.
  void conclude(std::int64_t steps, message<proto::StepTaken> taken, const step_call& call) {
    if (steps < total_steps_) {
      report_.set_reached(steps);
      saver_.value().report(taken.body);
      call.reply(std::move(taken));
      return;
    }
    const auto finished = [this, taken, call]() mutable {
      finished_ = true;
      saver_.value().report(taken.body);
      call.reply(std::move(taken));
    };
    saver_.value().when_free(true, true, [this, finished, call] {
      message<proto::Finish> request;
      request.body.set_node(self_.node().id());
      request.body.set_generation(generation());
      if (disturbed_) {
        resume(call);
      } else {
        call_async(self_, director(), request, no_time_limit).then(self_, finished, or_resume(call));
      }
    });
  }

  actor_context& self_;
  trainer_setup setup_;
  std::int64_t total_steps_;
  std::shared_ptr<shard_set> shards_ =
      std::make_shared<shard_set>(self_, std::vector<shard_set::member>{}, 0, 0);
  std::optional<step_saver> saver_;
  proto::Resume report_;
  bool enrolled_ = false;
  bool disturbed_ = false;  // This generation is over, or soon will be.
  bool finished_ = false;
  bool hurry_ = false;
  std::optional<error> dismissal_;
  std::optional<deferred<>> last_call_;
};

}  // namespace

trainer_actor spawn_trainer(node& home, trainer_setup setup) {
  return spawn<trainer_state>(home, std::move(setup));
}

}  // namespace troupe
