#include <troupe/actors/training/plan.hpp>
#include <troupe/actors/training/step_saver.hpp>
#include <troupe/actors/training/trainer.hpp>
#include <troupe/messages/failure.hpp>
#include <troupe/runtime/messaging/addresses.hpp>
#include <troupe/runtime/messaging/local_actor.hpp>

#include <algorithm>

namespace troupe {
namespace {

using detail::future_access;

/// Tells every member of this node's part in the run, and gives who does what. Stops `shard` unless it has a
/// part.
future<cast_list> introduce(node& home, const shard_actor& shard, proto::Participant participant) {
  *participant.mutable_shard() = address_of(home, shard);
  return future_access::transform(
      node_core::of(home).gather("training", participant.SerializeAsString()),
      [&home = node_core::of(home).handle(), shard](const result<std::vector<std::string>>& all) {
        result<cast_list> cast = detail::attempt([&] { return cast_list{all.value()}; });
        if (!cast || !cast.value().has_shard_on(home.rank())) {
          stop(home, shard);
        } else {
          message<proto::WatchTrainers> watched;
          watched.body.mutable_trainers()->Add(cast.value().trainers.begin(), cast.value().trainers.end());
          send(home, shard, std::move(watched));
        }
        return std::move(cast).value();
      });
}

/// Starts the shards from the keeper's checkpoint if there is one, and else from this trainer's weights.
future<void> install_run(const std::shared_ptr<shard_set>& shards, const trainer_setup& setup, int trainers,
                         const std::shared_ptr<checkpoint_keeper>& keeper) {
  const manifest* found = keeper ? keeper->found() : nullptr;
  proto::TrainingPlan plan = setup.plan;
  if (plan.slices() == 0) {
    plan.set_slices(found != nullptr && found->slices > 0 ? found->slices : trainers);
  }
  proto::Service service;
  *service.mutable_catalog() = plan.catalog();
  service.set_slices(plan.slices());
  service.set_first_step(found != nullptr ? found->step : 0);

  const catalog contents{plan.catalog()};
  std::vector<array> values(contents.parameters());
  node_core& core = node_core::of(shards->home());
  const result<void> checked = detail::attempt([&] {
    const array first =
        array_view{setup.weights}.on_gpu() ? porter{shards->home()}.copy_of(setup.weights) : setup.weights;
    for (int parameter = 0; parameter < contents.parameters(); ++parameter) {
      values[parameter] = contents.elements(parameter).of(first, contents.all_elements());
    }
    if (keeper) {
      keeper->expect(plan.catalog(), settings_of(plan));
    }
    if (const std::int64_t steps = schedule{plan}.steps(); service.first_step() > steps) {
      refuse("the checkpoint has {} steps, and this run only {}; raise 'epochs'", service.first_step(),
             steps);
    }
  });
  return future_access::chain(core.ready(checked), [=, &core, device = setup.device] {
    return future_access::chain(
        keeper ? keeper->resume(values) : core.ready<shard_set::source>(shard_set::source{.values = values}),
        [=](const shard_set::source& from) { return shards->install(service, 1, device, from); });
  });
}

class trainer_state {
public:
  using interface = trainer_actor;
  static constexpr const char* name = "trainer";

  trainer_state(actor_context& self, trainer_setup setup) : self_{self}, setup_{std::move(setup)} {}

  interface::behavior_type make_behavior() {
    return {[this](const message<proto::StartTraining>&) {
              start(deferred<proto::TrainingStarted>{self_});
              return later<proto::TrainingStarted>;
            },
            [this](message<proto::TakeStep>& step) {
              take_step(std::move(step), deferred<proto::StepTaken>{self_});
              return later<proto::StepTaken>;
            },
            [this](const message<proto::ReadRows>& asked) {
              const deferred<proto::RowsRead> call{self_};
              exchange request{.keys = asked.arrays.at(0)};
              request.body.mutable_pull()->set_table(asked.body.table());
              shards_->send(std::move(request))
                  .then(
                      self_, [call](const message<proto::Exchanged>& rows) { call.reply({{}, rows.arrays}); },
                      giving_up(call));
              return later<proto::RowsRead>;
            },
            [this](message<proto::Tally>& own) {
              const deferred<proto::Tallied> call{self_};
              tally(std::move(own))
                  .then(
                      self_, [call](message<proto::Tallied> sums) { call.reply(std::move(sums)); },
                      giving_up(call));
              return later<proto::Tallied>;
            },
            [this](const message<proto::EndTraining>& end) {
              self_.quit(end.body.has_cause() ? from_proto(end.body.cause()) : result<void>{});
            }};
  }

private:
  template <class Reply>
  std::function<void(const error&)> giving_up(const deferred<Reply>& call) {
    return [this, call](const error& cause) {
      call.fail(cause);
      self_.quit(cause);
    };
  }

  void start(const deferred<proto::TrainingStarted>& call) {
    proto::Participant participant;
    *participant.mutable_trainer() = to_proto(static_cast<local_actor&>(self_).address());
    *participant.mutable_plan() = setup_.plan;
    introduce(self_, spawn_shard(self_), std::move(participant))
        .then(self_, [this, call](const cast_list& cast) { meet_shards(cast, call); }, giving_up(call));
  }

  void meet_shards(const cast_list& cast, const deferred<proto::TrainingStarted>& call) {
    std::vector<shard_set::member> members;
    members.reserve(cast.shards.size());
    for (const auto& [rank, address] : cast.shards) {
      members.push_back({handle_at<shard_actor>(self_, from_proto(address), "shard"), address.node(),
                         fmt::format("rank {}", rank)});
    }
    const auto own = std::ranges::find(cast.trainer_ranks, self_.node().rank()) - cast.trainer_ranks.begin();
    trainers_ = static_cast<int>(cast.trainers.size());
    shards_ = std::make_shared<shard_set>(self_, std::move(members), static_cast<int>(own), trainers_);
    const auto fetch = [this, call] { fetch_first_weights(call); };
    if (own > 0) {
      shards_->describe(true).then(self_, fetch, giving_up(call));
    } else if (!setup_.plan.checkpoints()) {
      install_run(shards_, setup_, trainers_, nullptr).then(self_, fetch, giving_up(call));
    } else {
      checkpoint_keeper::open(shards_, setup_.checkpoints)
          .then(
              self_,
              [this, call, fetch](const std::shared_ptr<checkpoint_keeper>& keeper) {
                saver_.emplace(self_, keeper);
                install_run(shards_, setup_, trainers_, keeper).then(self_, fetch, giving_up(call));
              },
              giving_up(call));
    }
  }

  void fetch_first_weights(const deferred<proto::TrainingStarted>& call) {
    const message<proto::Service>& service = shards_->service();
    message<proto::TrainingStarted> started{{}, service.arrays};
    started.body.set_trainer(shards_->trainer());
    started.body.set_trainers(trainers_);
    started.body.set_slices(service.body.slices());
    started.body.set_step(service.body.first_step());
    fetch_weights({}).then(
        self_,
        [this, call, started](const message<proto::Exchanged>& answer) {
          take_weights(answer);
          // A trainer that ended at once, or pushed under async, would disturb those who are still fetching.
          wait_for_all().then(self_, [call, started](const auto&) { call.reply(started); }, giving_up(call));
        },
        giving_up(call));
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
    return call_async(self_, shards_->members().front().actor, std::move(own));
  }

  future<message<proto::Tallied>> wait_for_all() {
    return tally({{}, {array::zeros({element_type::float64, {0, 0}})}});
  }

  void take_step(message<proto::TakeStep> step, const deferred<proto::StepTaken>& call) {
    if (!saver_ || !step.body.save()) {
      push(std::move(step), call);
      return;
    }
    saver_->when_idle([this, step, call]() mutable {
      saver_->start(step.body.push().id(), step.arrays.back());
      step.arrays.pop_back();
      push(std::move(step), call);
    });
  }

  void push(message<proto::TakeStep> step, const deferred<proto::StepTaken>& call) {
    message<proto::Exchange> packed{{}, std::move(step.arrays)};
    packed.body.mutable_push()->Swap(step.body.mutable_push());
    fetch_weights(exchange::from(std::move(packed)))
        .then(
            self_,
            [this, call, last = step.body.last()](const message<proto::Exchanged>& answer) {
              take_weights(answer);
              end_step(answer.body.outcome(), last, call);
            },
            giving_up(call));
  }

  void end_step(const proto::Outcome& outcome, bool last, const deferred<proto::StepTaken>& call) {
    const auto reply = [this, outcome, call](const auto&...) {
      message<proto::StepTaken> taken;
      *taken.body.mutable_outcome() = outcome;
      if (saver_) {
        saver_->report(taken.body);
      }
      call.reply(std::move(taken));
    };
    if (saver_) {
      saver_->finish(outcome);
    }
    if (!last) {
      reply();
      return;
    }
    // The shards end with the first trainer that does, so none may before all have their weights and the last
    // checkpoint is whole.
    const auto meet = [this, reply, call] { wait_for_all().then(self_, reply, giving_up(call)); };
    saver_ ? saver_->when_idle(meet) : meet();
  }

  actor_context& self_;
  trainer_setup setup_;
  int trainers_ = 0;
  std::shared_ptr<shard_set> shards_;
  std::optional<step_saver> saver_;
};

}  // namespace

trainer_actor spawn_trainer(node& home, trainer_setup setup) {
  return spawn<trainer_state>(home, std::move(setup));
}

future<void> host_shard_async(node& home) {
  const shard_actor shard = spawn_shard(home);
  const auto over = std::make_shared<detail::future_state<void>>(node_core::of(home).home());
  future_access::when_ready(introduce(home, shard, {}), [over, shard, &home = node_core::of(home).handle()](
                                                            const result<cast_list>& cast) {
    if (!cast) {
      over->fail(cast.failure());
      return;
    }
    future_access::when_ready(ended(home, shard), [over](const result<void>& outcome) {
      // Trainers that leave their loops early are no failure of this node's.
      over->complete(outcome || outcome.failure().code() == errc::cancelled ? result<void>{} : outcome);
    });
  });
  return future{over};
}

}  // namespace troupe
