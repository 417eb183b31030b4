#include <troupe/actors/checkpoints/format/shard_file.hpp>
#include <troupe/actors/parameters/shard/client_table.hpp>
#include <troupe/actors/parameters/shard/shard.hpp>
#include <troupe/actors/parameters/shard/shard_engine.hpp>
#include <troupe/actors/parameters/shard/tallies.hpp>
#include <troupe/actors/recovery/restorer.hpp>
#include <troupe/actors/recovery/service_guard.hpp>
#include <troupe/messages/text/fail.hpp>
#include <troupe/runtime/membership/services.hpp>
#include <troupe/runtime/node/job_view.hpp>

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
    return {
        [this](const message<proto::Attach>& in) {
          return serve<proto::Attached>([&](const auto& call) { call.reply({attach(in.body)}); });
        },
        [this](const message<proto::Detach>& in) { detach(in.body); },
        [this](const message<proto::Elect>& in) {
          return serve<proto::Elected>([&](const auto& call) { elect(in.body, call); });
        },
        [this](const message<proto::Stage>& in) {
          return serve<void>([&](const auto& call) { stage(in, call); });
        },
        [this](const message<proto::Commit>& in) {
          return serve<void>([&](const auto& call) {
            commit(in.body.service(), in.arrays);
            protect(call);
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
          return serve<proto::Vote>([&](const auto& call) { commit(in.body.service()).take(in.body, call); });
        },
        [this](const message<proto::Verdict>& in) {
          return serve<void>([&](const auto& call) {
            commit(in.body.service()).take(in.body);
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
          return serve<proto::Tallied>([&](const auto& call) {
            const int trainers = commit(in.body.service()).service().trainers();
            tallies_.add(in, call);
            check_in_step();
            tallies_.answer_if_complete(trainers);
          });
        },
        [this](const message<proto::Hold>& in) {
          return serve<proto::Held>([&](const auto& call) {
            message<proto::Held> held;
            held.body.set_updates(commit(in.body.service()).hold(!in.body.release()));
            call.reply(std::move(held));
          });
        },
        [this](const message<proto::Capture>& in) {
          return serve<proto::Captured>(
              [&](const auto& call) { restorer_.capture(commit(in.body.service()), in.body, call); });
        },
        [this](const message<proto::KeepCopy>& in) {
          return serve<void>([&](const auto& call) {
            restorer_.keep_copy(in);
            call.reply();
          });
        },
        [this](const message<proto::CommitSnapshot>& in) {
          restorer_.commit(in.body.snapshot());
          answer_describers();
        },
        [this](const message<proto::Halt>& in) {
          return serve<void>([&](const auto& call) { halt(in.body, call); });
        },
        [this](const message<proto::Rebuild>& in) {
          return serve<void>([&](const auto& call) { rebuild(in.body, call); });
        },
        [this](const message<proto::Fetch>& in) {
          return serve<proto::Image>([&](const auto& call) { restorer_.fetch(in.body, call); });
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
    if (!engine_) {
      throw broken_.value_or(generation_over());
    }
    return *engine_;
  }

  proto::Attached attach(const proto::Attach& request) {
    const int trainer = request.trainer();
    proto::Attached attached;
    if (trainer >= 0 && committed_) {
      check_trainers(engine().service(), request.trainers());
      engine_->admit(trainer);
      attached.set_last_push(engine_->rounds().last_push(trainer));
      attached.set_pushes(engine_->rounds().pushes(trainer));
    }
    client_table_.attach(id_of(request.client()), {trainer, request.trainers()});
    watch_node(request.client().node());
    return attached;
  }

  void watch_node(std::uint64_t home) {
    if (watched_nodes_.insert(home).second) {
      const auto lose = [this, home](const auto&...) {
        watched_nodes_.erase(home);
        for (const client_id& client : client_table_.lose(home)) {
          election_.withdraw(client);
        }
        pass_on_departures();
      };
      troupe::watch_node(self_, home, lose);
    }
  }

  /// So that nobody waits for a trainer whose node ends before it has come.
  void expect_trainers(const proto::Service& service) {
    client_table_.settle(service.trainers());
    for (int trainer = 0; trainer < service.trainer_ranks_size(); ++trainer) {
      const result<std::uint64_t> home = job_view::of(self_).node_of_rank(service.trainer_ranks(trainer));
      client_table_.expect({trainer, service.trainers()}, home ? home.value() : 0);
      if (home) {
        watch_node(home.value());
      }
    }
    std::ignore = client_table_.lose(0);
  }

  void detach(const proto::Detach& notice) {
    client_table_.detach(id_of(notice.client()), notice.stays());
    if (!notice.stays()) {
      election_.withdraw(id_of(notice.client()));
    }
    pass_on_departures();
  }

  void pass_on_departures() {
    if (committed_ && engine_) {
      for (const auto& [who, lost] : client_table_.take_departures()) {
        engine_->leave(who.trainer, lost);
      }
    }
    if (client_table_.empty() && (committed_ ? broken_ || (engine_ && engine_->rounds().all_leaving())
                                             : client_table_.all_departed())) {
      on_deserted_();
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
    const auto layout = std::make_shared<const shard_layout>(request.body.service(), request.body.shard(),
                                                             device_manager{self_}.operators());
    const auto load = [layout, request, &files = self_.node().disk()] {
      return request.body.files().empty() ? shard_store::first_values(*layout, request.arrays)
                                          : read_shard(files, *layout, request.body);
    };
    check_can_guard(self_, request.body.service());
    shard_engine::start(self_, {request.body.service(), layout, load})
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
    const bool is_served = engine_ && engine_->service().id() == service;
    if (!is_served && (restorer_.generation() > 0 || broken_)) {
      throw broken_.value_or(generation_over());
    }
    if (!is_served) {
      fail(errc::invalid_state,
           "this shard does not hold that initialisation; every client must list the same shards");
    }
    if (!state.empty()) {
      state_ = state;
    }
    if (!std::exchange(committed_, true)) {
      election_.close();
      expect_trainers(engine_->service());
      watch_guard(engine_->service());
      answer_describers();
      pass_on_departures();
    }
    return *engine_;
  }

  void describe(const proto::Describe& request, const deferred<proto::Service>& call) {
    // Nobody may push to a guarded service before it has a snapshot to go back to.
    const bool is_open = engine_ && engine_->service().id() != request.stale() &&
                         (engine_->service().snapshot_nanoseconds() == 0 || restorer_.is_safe());
    if (broken_) {
      call.fail(*broken_);
    } else if (committed_ ? !is_open : request.wait()) {
      describing_.emplace_back(request, call);
    } else {
      call.reply({engine().service(), restorer_.generation() == 0 ? state_ : std::vector<array>{}});
    }
  }

  void answer_describers() {
    for (const auto& [request, call] : std::exchange(describing_, {})) {
      describe(request, call);
    }
  }

  /// Answers the first shard's Commit.
  void protect(const deferred<>& call) {
    if (engine_->layout().shard > 0 || engine_->service().snapshot_nanoseconds() == 0) {
      call.reply();
      return;
    }
    await_first_snapshot(self_, engine_->service())
        .then(self_, [call] { call.reply(); }, [call](const error& failure) { call.fail(failure); });
  }

  void watch_guard(const proto::Service& service) {
    if (service.snapshot_nanoseconds() == 0) {
      return;
    }
    const auto give_up = [this](const error& cause) {
      broken_ = cause;
      stop_engine(cause, [] {});
      answer_describers();
      pass_on_departures();
    };
    guard_ended(self_, service).then(self_, [] {}, give_up);
  }

  /// Calls `done` when the device has finished.
  void stop_engine(const error& cause, std::function<void()> done) {
    tallies_.dismiss(cause);
    after_halt_.push_back(std::move(done));
    const auto finish = [this] {
      halting_.reset();
      std::ranges::for_each(std::exchange(after_halt_, {}), [](const auto& next) { next(); });
    };
    if (engine_) {
      halting_ = std::exchange(engine_, nullptr);
      halting_->halt(cause, finish);
    } else if (!halting_) {
      finish();
    }
  }

  void halt(const proto::Halt& order, const deferred<>& call) {
    restorer_.enter(order.generation());
    stop_engine(generation_over(), [this, order, call] {
      restorer_.go_back(order);
      call.reply();
    });
  }

  void rebuild(const proto::Rebuild& order, const deferred<>& call) {
    restorer_.rebuild(order).then(
        self_,
        [this, call](std::shared_ptr<shard_engine> started) {
          if (started->service().generation() != restorer_.generation() || broken_) {
            call.fail(generation_over());
            return;
          }
          engine_ = std::move(started);
          committed_ = true;
          for (const auto& [trainer, lost] : client_table_.absent()) {
            engine_->leave(trainer, lost);
          }
          pass_on_departures();
          call.reply();
        },
        [call](const error& failure) { call.fail(failure); });
  }

  void probe(const proto::Probe& request, const deferred<>& call) {
    self_.node()
        .offload(
            [request, &files = self_.node().disk()] {
              if (!std::ranges::equal(files.read_all(request.file()),
                                      std::as_bytes(std::span{request.contents()}))) {
                refuse("its {} is another job's", request.file());
              }
            },
            offload_start::at_once)
        .then(self_, [call] { call.reply(); }, [call](const error& failure) { call.fail(failure); });
  }

  void check_in_step() {
    if (const result<void> agreed = tallies_.check_in_step(engine_->rounds(), engine_->service().trainers());
        !agreed) {
      self_.quit(agreed);
    }
  }

  actor_context& self_;
  std::function<void()> on_deserted_;

  client_table client_table_;
  std::set<std::uint64_t> watched_nodes_;

  election election_;
  std::int64_t term_ = 0;
  std::int64_t stagings_ = 0;
  std::shared_ptr<shard_engine> engine_;
  bool committed_ = false;
  std::vector<array> state_;
  restorer restorer_{self_};
  std::shared_ptr<shard_engine> halting_;  // Until its device has finished.
  std::vector<std::function<void()>> after_halt_;
  std::optional<error> broken_;  // Why a guarded service is beyond recovery.
  std::vector<std::pair<proto::Describe, deferred<proto::Service>>> describing_;

  tally_sheet tallies_;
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
