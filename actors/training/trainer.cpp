#include <troupe/actors/parameters/shard.hpp>
#include <troupe/actors/training/plan.hpp>
#include <troupe/actors/training/trainer.hpp>
#include <troupe/messages/array_sharing.hpp>
#include <troupe/messages/failure.hpp>
#include <troupe/runtime/messaging/addresses.hpp>
#include <troupe/runtime/messaging/local_actor.hpp>

#include <algorithm>

namespace troupe {
namespace {

/// Tells every member of this node's part in the run, and gives who does what. Stops `shard` unless it has a
/// part.
future<cast_list> introduce(node& home, const shard_actor& shard, proto::Participant participant) {
  *participant.mutable_shard() = address_of(home, shard);
  return detail::future_access::transform(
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
            [this](message<proto::Push>& whole) {
              push(std::move(whole), deferred<proto::Applied>{self_});
              return later<proto::Applied>;
            },
            [this](message<proto::Tally>& tally) {
              const deferred<proto::Tallied> call{self_};
              tally.body.set_trainer(number_);
              call_async(self_, shards_.at(0).actor, std::move(tally))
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
  struct shard_link {
    shard_actor actor;
    std::int64_t first;
    array weights;  // Its range of this trainer's.
    bool in_place;
  };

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
        .then(self_, [this, call](const cast_list& cast) { attach(cast, call); }, giving_up(call));
  }

  void attach(const cast_list& cast, const deferred<proto::TrainingStarted>& call) {
    node& home = self_;
    number_ =
        static_cast<int>(std::ranges::find(cast.trainer_ranks, home.rank()) - cast.trainer_ranks.begin());
    std::vector<future<message<proto::Weights>>> attached;
    for (const cast_list::shard& shard : cast.shards) {
      const link* route = node_core::of(home).link_to(shard.rank);
      const shard_link& added = shards_.emplace_back(
          handle_at<shard_actor>(home, from_proto(shard.actor), "shard"), shard.first,
          setup_.weights.part(shard.first, shard.count), route == nullptr || route->pipe().shares_memory());
      if (number_ == 0) {
        configure(added, cast);
      }
      message<proto::Attach> request;
      request.body.set_trainer(number_);
      attached.push_back(call_async(home, added.actor, std::move(request)));
    }
    message<proto::TrainingStarted> started;
    started.body.set_trainer(number_);
    started.body.set_trainers(static_cast<int>(cast.trainers.size()));
    when_all(std::move(attached))
        .then(
            self_,
            [this, call, started](const auto& replies) {
              take_weights(replies);
              call.reply(started);
            },
            giving_up(call));
  }

  /// A shard that cannot be configured fails, and so fails everyone's Attach.
  void configure(const shard_link& shard, const cast_list& cast) {
    message<proto::ConfigureShard> request{{}, {array::copy_of(shard.weights)}};
    request.body.set_trainers(static_cast<int>(cast.trainers.size()));
    *request.body.mutable_optimizer() = setup_.plan.optimizer();
    request.body.set_device(setup_.device);
    send(self_, shard.actor, std::move(request));
  }

  void push(message<proto::Push> whole, const deferred<proto::Applied>& call) {
    whole.body.set_trainer(number_);
    std::vector<future<message<proto::Applied>>> applied;
    for (const shard_link& shard : shards_) {
      message<proto::Push> part{whole.body, {}};
      part.body.set_in_place(shard.in_place);
      for (const array& gradients : whole.arrays) {
        part.arrays.push_back(gradients.part(shard.first, shard.weights.size()));
      }
      if (shard.in_place) {
        part.arrays.push_back(array_sharing::lend(shard.weights));
      }
      applied.push_back(call_async(self_, shard.actor, std::move(part)));
    }
    when_all(std::move(applied))
        .then(
            self_,
            [this, call](const auto& replies) {
              take_weights(replies);
              call.reply({replies.front().body});
            },
            giving_up(call));
  }

  template <class Reply>
  void take_weights(const std::vector<message<Reply>>& replies) {
    for (std::size_t i = 0; i < replies.size(); ++i) {
      if (!replies[i].arrays.empty()) {
        array_view{replies[i].arrays.front()}.copy_to(shards_[i].weights.writable());
      }
    }
  }

  actor_context& self_;
  trainer_setup setup_;
  int number_ = 0;
  std::vector<shard_link> shards_;
};

}  // namespace

trainer_actor spawn_trainer(node& home, trainer_setup setup) {
  return spawn<trainer_state>(home, std::move(setup));
}

future<void> host_shard_async(node& home) {
  const shard_actor shard = spawn_shard(home);
  const auto over = std::make_shared<detail::future_state<void>>(node_core::of(home).home());
  detail::future_access::when_ready(
      introduce(home, shard, {}),
      [over, shard, &home = node_core::of(home).handle()](const result<cast_list>& cast) {
        if (!cast) {
          over->fail(cast.failure());
          return;
        }
        detail::future_access::when_ready(ended(home, shard), [over](const result<void>& outcome) {
          // Trainers that leave their loops early are no failure of this node's.
          over->complete(outcome || outcome.failure().code() == errc::cancelled ? result<void>{} : outcome);
        });
      });
  return future{over};
}

}  // namespace troupe
