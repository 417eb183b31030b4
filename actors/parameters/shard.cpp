#include <troupe/actors/parameters/attendance.hpp>
#include <troupe/actors/parameters/shard.hpp>
#include <troupe/actors/parameters/shard_engine.hpp>
#include <troupe/actors/parameters/tallies.hpp>
#include <troupe/messages/fail.hpp>
#include <troupe/runtime/messaging/addresses.hpp>

#include <map>
#include <set>

namespace troupe {
namespace {

class shard_state {
public:
  using interface = shard_actor;
  static constexpr const char* name = "shard";

  shard_state(actor_context& self, std::function<void()> on_deserted)
      : self_{self}, on_deserted_{std::move(on_deserted)} {}

  interface::behavior_type make_behavior() {
    return {[this](const message<proto::Attach>& in) {
              return serve<proto::Attached>([&](const auto& call) { call.reply({attach(in.body)}); });
            },
            [this](const message<proto::Detach>& in) { detach(in.body); },
            [this](const message<proto::WatchTrainers>& in) { watch(in.body); },
            [this](const message<proto::Elect>& in) {
              return serve<proto::Elected>([&](const auto& call) { elect(in.body, call); });
            },
            [this](const message<proto::Stage>& in) {
              return serve<void>([&](const auto& call) { stage(in, call); });
            },
            [this](const message<proto::Commit>& in) {
              return serve<void>([&](const auto& call) {
                commit(in.body.service(), in.arrays);
                call.reply();
              });
            },
            [this](const message<proto::Describe>& in) {
              return serve<proto::Service>([&](const auto& call) { describe(in.body, call); });
            },
            [this](message<proto::Exchange>& in) {
              return serve<proto::Exchanged>([&](const auto& call) {
                shard_engine& serving = commit(in.body.service());
                serving.take(std::move(in), call);
                check_in_step();
              });
            },
            [this](const message<proto::AskVote>& in) {
              return serve<proto::Vote>([&](const auto& call) { engine().take(in.body, call); });
            },
            [this](const message<proto::Verdict>& in) {
              return serve<void>([&](const auto& call) {
                engine().take(in.body);
                call.reply();
              });
            },
            [this](const message<proto::Probe>& in) {
              return serve<void>([&](const auto& call) { probe(in.body, call); });
            },
            [this](const message<proto::Save>& in) {
              return serve<proto::Saved>(
                  [&](const auto& call) { commit(in.body.service()).take(in.body, call); });
            },
            [this](const message<proto::Tally>& in) {
              return serve<proto::Tallied>([&](const auto& call) { tally(in, call); });
            }};
  }

private:
  using client_id = election::client;

  static client_id id_of(const proto::ClientId& wire) { return {wire.node(), wire.number()}; }

  /// Hands the call to `work`, whose error is the caller's and leaves the shard alive.
  template <class Reply, class Work>
  answer<Reply> serve(const Work& work) {
    const deferred<Reply> call{self_};
    if (const result<void> taken = detail::attempt([&] { work(call); }); !taken) {
      call.fail(taken.failure());
    }
    return later<Reply>;
  }

  [[nodiscard]] shard_engine& engine() const {
    if (!committed_) {
      fail(errc::invalid_state, "the parameters are not initialised yet");
    }
    return *engine_;
  }

  proto::Attached attach(const proto::Attach& request) {
    const int trainer = request.trainer();
    proto::Attached attached;
    if (trainer >= 0 && committed_) {
      check_trainers(engine_->service(), request.trainers());
      engine_->admit(trainer);
      attached.set_last_push(engine_->rounds().last_push(trainer));
      attached.set_pushes(engine_->rounds().pushes(trainer));
    }
    attendance_.attach(id_of(request.client()), {trainer, request.trainers()});
    watch_node(request.client().node());
    return attached;
  }

  void watch_node(std::uint64_t home) {
    if (watched_nodes_.insert(home).second) {
      const auto lose = [this, home](const auto&...) {
        watched_nodes_.erase(home);
        for (const client_id& client : attendance_.lose(home)) {
          election_.withdraw(client);
        }
        pass_on_departures();
      };
      // A node's agent ends when the node does.
      ended(self_, handle_at<actor<takes<proto::Detach>>>(self_, {home, router::agent_number}, "agent"))
          .then(self_, lose, lose);
    }
  }

  /// So that nobody waits for a trainer whose node ends before it has come.
  void expect_trainers(const proto::Service& service) {
    attendance_.settle(service.trainers());
    for (int trainer = 0; trainer < service.trainer_ranks_size(); ++trainer) {
      const result<std::uint64_t> home = node_core::of(self_).node_of_rank(service.trainer_ranks(trainer));
      attendance_.expect({trainer, service.trainers()}, home ? home.value() : 0);
      if (home) {
        watch_node(home.value());
      }
    }
    std::ignore = attendance_.lose(0);
  }

  void detach(const proto::Detach& notice) {
    attendance_.detach(id_of(notice.client()), notice.stays());
    if (!notice.stays()) {
      election_.withdraw(id_of(notice.client()));
    }
    pass_on_departures();
  }

  void pass_on_departures() {
    if (committed_) {
      for (const auto& [who, lost] : attendance_.take_departures()) {
        engine_->leave(who.trainer, lost);
      }
    }
    if (attendance_.empty() && (committed_ ? engine_->rounds().all_leaving() : attendance_.all_departed())) {
      on_deserted_();
    }
  }

  void watch(const proto::WatchTrainers& watched) {
    for (const proto::ActorAddress& trainer : watched.trainers()) {
      ended(self_,
            handle_at<actor<takes<proto::Tally, proto::Tallied>>>(self_, from_proto(trainer), "trainer"))
          .then(self_, [this] { self_.quit(); }, [this](const error& cause) { self_.quit(cause); });
    }
  }

  void elect(const proto::Elect& request, const deferred<proto::Elected>& call) {
    election_.stand(id_of(request.client()), [call](std::int64_t term) {
      message<proto::Elected> elected;
      elected.body.set_term(term);
      call.reply(elected);
    });
  }

  void check_may_stage(std::int64_t term) const {
    if (committed_ || term < term_) {
      fail(errc::invalid_state, "{}",
           committed_ ? "the parameters are initialised already" : "another client has been elected");
    }
  }

  void stage(const message<proto::Stage>& request, const deferred<>& call) {
    const std::int64_t term = request.body.term();
    check_may_stage(term);
    term_ = term;
    engine_.reset();
    shard_engine::start(self_, request)
        .then(
            self_,
            [this, call, number = ++stagings_](std::shared_ptr<shard_engine> started) {
              if (committed_ || number != stagings_) {
                call.fail({errc::invalid_state, "a later initialisation has replaced this one"});
                return;
              }
              engine_ = std::move(started);
              call.reply();
            },
            [call](const error& failure) { call.fail(failure); });
  }

  shard_engine& commit(std::uint64_t service, const std::vector<array>& state = {}) {
    if (!engine_ || engine_->service().id() != service) {
      fail(errc::invalid_state,
           "this shard does not hold that initialisation; every client must list the same shards");
    }
    if (!std::exchange(committed_, true)) {
      state_ = state;
      election_.close();
      expect_trainers(engine_->service());
      for (const auto& call : std::exchange(describing_, {})) {
        describe({}, call);
      }
      pass_on_departures();
    }
    return *engine_;
  }

  void describe(const proto::Describe& request, const deferred<proto::Service>& call) {
    if (request.wait() && !committed_) {
      describing_.push_back(call);
    } else {
      call.reply({engine().service(), state_});
    }
  }

  void probe(const proto::Probe& request, const deferred<>& call) {
    self_.node()
        .offload([request, &files = self_.node().disk()] {
          if (!std::ranges::equal(files.read_all(request.file()),
                                  std::as_bytes(std::span{request.contents()}))) {
            refuse("its {} is another job's", request.file());
          }
        })
        .then(self_, [call] { call.reply(); }, [call](const error& failure) { call.fail(failure); });
  }

  void tally(const message<proto::Tally>& request, const deferred<proto::Tallied>& call) {
    const auto trainers = static_cast<std::size_t>(engine().service().trainers());
    tallying_.push_back(call);
    tallies_.emplace(request.body.trainer(), request);
    check_in_step();
    if (tallies_.size() == trainers) {
      const result<proto::Tallied> sums = sum_columns(std::exchange(tallies_, {}));
      for (const auto& waiting : std::exchange(tallying_, {})) {
        sums ? waiting.reply({sums.value()}) : waiting.fail(sums.failure());
      }
    }
  }

  void check_in_step() {
    const round_table& rounds = engine_->rounds();
    for (const auto& [evaluating, content] : tallies_) {
      for (int other = 0; other < engine_->service().trainers(); ++other) {
        if (rounds.last_push(other) > rounds.last_push(evaluating)) {
          self_.quit(make_error(errc::invalid_argument,
                                "trainer {} evaluates while trainer {} takes a step; all must evaluate "
                                "between the same two steps",
                                evaluating, other));
          return;
        }
      }
    }
  }

  actor_context& self_;
  std::function<void()> on_deserted_;

  attendance attendance_;
  std::set<std::uint64_t> watched_nodes_;

  election election_;
  std::int64_t term_ = 0;
  std::int64_t stagings_ = 0;
  std::shared_ptr<shard_engine> engine_;
  bool committed_ = false;
  std::vector<array> state_;
  std::vector<deferred<proto::Service>> describing_;

  std::vector<deferred<proto::Tallied>> tallying_;
  std::map<int, message<proto::Tally>> tallies_;
};

}  // namespace

void check_trainers(const proto::Service& service, int trainers) {
  if (service.trainers() != trainers) {
    refuse("the service has {} trainers, and this client counts {}", service.trainers(), trainers);
  }
}

shard_actor spawn_shard(node& home, std::function<void()> on_deserted) {
  return spawn<shard_state>(home, std::move(on_deserted));
}

}  // namespace troupe
