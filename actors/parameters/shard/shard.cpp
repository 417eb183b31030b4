#include <troupe/actors/checkpoints/format/shard_file.hpp>
#include <troupe/actors/parameters/shard/client_desk.hpp>
#include <troupe/actors/parameters/shard/first_pieces.hpp>
#include <troupe/actors/parameters/shard/shard.hpp>
#include <troupe/actors/parameters/shard/shard_engine.hpp>
#include <troupe/actors/parameters/shard/tallies.hpp>
#include <troupe/actors/recovery/service_controller.hpp>
#include <troupe/messages/text/fail.hpp>

namespace troupe {
namespace {

class shard_state {
public:
  using interface = shard_actor;
  static constexpr const char* name = "shard";

  /// Without `on_deserted` it is a training run's.
  shard_state(actor_context& self, std::function<void()> on_deserted)
      : self_{self}, has_controller_{!on_deserted} {
    if (on_deserted) {
      clients_.emplace(self_, std::move(on_deserted));
      self_.hold_until(take_lost_place(self_, own_address())
                           .then_result(self_, [this](const result<std::optional<proto::Service>>& found) {
                             if (!found || found.value()) {
                               follow(found ? result<proto::Service>{*found.value()} : found.failure());
                             }
                           }));
    }
  }

  interface::behavior_type make_behavior() {
    return {[this](const message<proto::Attach>& in) {
              return serve_in<proto::Attached>(in.body.generation(), [this, in](const auto& call) {
                // A reader of a run learns of its first generation as of any other.
                shard_engine* engine = is_committed() || !clients_ ? &running() : nullptr;
                call.reply({clients_ ? clients_->attach(in.body, engine) : proto::Attached{}});
              });
            },
            [this](const message<proto::Detach>& in) {
              if (clients_) {
                clients_->detach(in.body);
              }
              return serve_in<void>(in.body.generation(), [this](const auto& call) {
                if (is_committed()) {
                  std::ignore = running();
                }
                call.reply();
              });
            },
            [this](const message<proto::Elect>& in) {
              return serve<proto::Elected>([&](const auto& call) {
                clients_ ? clients_->elect(in.body, call) : call.reply(message<proto::Elected>{});
              });
            },
            [this](const message<proto::Stage>& in) {
              return serve<void>([&](const auto& call) { stage(in, call); });
            },
            [this](const message<proto::Commit>& in) {
              return serve<void>([&](const auto& call) {
                state_ = in.arrays;
                commit(in.body.service());
                call.reply();
              });
            },
            [this](const message<proto::Describe>& in) {
              return serve<proto::Service>([&](const auto& call) { describe(in.body, call); });
            },
            [this](const message<proto::Reload>& in) {
              return serve_in<void>(in.body.generation(), [this, in](const auto& call) { reload(in, call); });
            },
            [this](message<proto::Exchange>& in) {
              const proto::Generation generation = in.body.generation();
              return serve_in<proto::Exchanged>(
                  generation,
                  [this, in = std::move(in)](const auto& call) mutable { take(std::move(in), call); });
            },
            [this](const message<proto::Relayed>& in) {
              return serve<void>([&](const auto& call) {
                if (phase_ == phase::running && in.body.generation().number() == generation_) {
                  engine_->take(in.body);
                }
                call.reply();
              });
            },
            [this](const message<proto::AskVote>& in) {
              return serve_in<proto::Vote>(in.body.generation(),
                                           [this, in](const auto& call) { running().take(in.body, call); });
            },
            [this](const message<proto::Verdict>& in) {
              return serve_in<void>(in.body.push().generation(), [this, in](const auto& call) {
                running().rounds().decide(in.body.push().trainer(), in.body.push().number(), in.body.votes());
                engine_->advance();
                call.reply();
              });
            },
            [this](const message<proto::Probe>& in) { return reply_with(self_, probe(in.body)); },
            [this](const message<proto::Tally>& in) {
              return serve_in<proto::Tallied>(in.body.generation(), [this, in](const auto& call) {
                const int trainers = running().service().trainers();
                tallies_.add(in, call);
                check_in_step();
                tallies_.answer_if_complete(trainers);
              });
            },
            [this](const message<proto::Sums>& in) {
              return serve_in<void>(in.body.generation(),
                                    [this, in](const auto& call) { following().take(in, call); });
            },
            [this](const message<proto::Copy>& in) {
              return serve_in<void>(in.body.generation(),
                                    [this, in](const auto& call) { following().take(in, call); });
            },
            [this](const message<proto::Halt>& in) {
              return serve<void>([&](const auto& call) {
                commit(in.body.service());
                next_generation_ = in.body.next();
                take_ahead();
                halt(generation_over(), [call] { call.reply(); });
              });
            },
            [this](const message<proto::AskHoldings>& in) {
              return serve<proto::Holdings>([&](const auto& call) { report(in.body, call); });
            },
            [this](const message<proto::Resume>& in) {
              return reply_with(self_, resume(in), other_messages::wait);
            },
            [this](const message<proto::CatchUp>& in) {
              return serve<void>([&](const auto& call) { engine_->catch_up(in.body, call); });
            },
            [this](const message<proto::AskCopy>& in) {
              return serve<proto::Copy>([&](const auto& call) {
                if (phase_ != phase::reported || !engine_) {  // The asker has been dropped since.
                  throw generation_over();
                }
                engine_->hand_out(in.body.piece(), call);
              });
            },
            [this](const message<proto::AwaitCopies>& in) {
              return serve_in<void>(in.body.generation(),
                                    [this](const auto& call) { running().await_copies(call); });
            },
            [this](const message<proto::Vet>& in) {
              return reply_with(self_, future_from([&] {
                                         return shard_engine::open_device(self_, in.body.service(),
                                                                          in.body.stands_in());
                                       }).then([](const device&) {}));
            }};
  }

private:
  enum class phase : std::uint8_t {
    blank,  // It may have staged values.
    running,
    halted,    // It still follows other owners.
    reported,  // It has told the controller what it holds, or holds nothing.
  };

  /// Hands the call to `work`, whose error is the caller's and leaves the shard alive.
  template <class Reply, class Work>
  answer<Reply> serve(Work work) {
    run(deferred<Reply>{self_}, work);
    return later<Reply>;
  }

  template <class Reply, class Work>
  static void run(const deferred<Reply>& call, Work& work) {
    if (const result<void> taken = detail::attempt([&] { work(call); }); !taken) {
      call.fail(taken.failure());
    }
  }

  /// The same, in the request's generation. A client that has yet to learn the service's id gives only a
  /// number.
  template <class Reply, class Generation, class Work>
  answer<Reply> serve_in(const Generation& wanted, Work work) {
    std::int64_t number = 0;
    std::optional<std::uint64_t> service;
    if constexpr (std::is_integral_v<Generation>) {
      number = wanted;
    } else {
      number = wanted.number();
      service = wanted.service();
    }
    auto checked = [this, number, service, work = std::move(work)](const deferred<Reply>& call) mutable {
      if (number != generation_) {
        throw broken_.value_or(generation_over());
      }
      if (service) {
        commit(*service);
      }
      work(call);
    };
    if (!is_ahead(number)) {
      return serve<Reply>(std::move(checked));
    }
    ahead_.emplace_back(number, [call = deferred<Reply>{self_}, checked = std::move(checked)]() mutable {
      run(call, checked);
    });
    return later<Reply>;
  }

  [[nodiscard]] bool is_ahead(std::int64_t generation) const {
    return generation > generation_ && generation >= next_generation_ && !broken_;
  }

  [[nodiscard]] proto::ActorAddress own_address() { return address_of(self_, own_handle<interface>(self_)); }

  [[nodiscard]] bool is_committed() const noexcept { return phase_ != phase::blank; }

  [[nodiscard]] shard_engine& running() const {
    if (phase_ != phase::running) {
      throw broken_.value_or(generation_over());
    }
    return *engine_;
  }

  [[nodiscard]] shard_engine& following() const {
    return phase_ == phase::halted && !broken_ ? *engine_ : running();
  }

  void take(message<proto::Exchange> arrived, const deferred<proto::Exchanged>& call) {
    shard_engine& engine = running();
    if (const proto::Push& push = arrived.body.push();
        !clients_ && arrived.body.has_push() && !comes_early(push)) {
      // A step is closed and then sealed, and trainers may evaluate before, between or after the two.
      tallies_.note_push(arrived.body.trainer(),
                         (2 * push.number()) - (push.stage() == proto::Push::CLOSING ? 1 : 0));
      check_in_step();
    }
    engine.take(std::move(arrived), call);
  }

  void check_in_step() {
    if (const result<void> agreed = tallies_.check_in_step(); !agreed) {
      self_.quit(agreed);
    }
  }

  [[nodiscard]] shard_engine::loader loader_of(const proto::Resume& order) const {
    return [stored = order.stored(), owned = shard_engine::pieces_at(order.service(), order.shard(), true),
            &files = self_.node().disk()](const shard_layout& layout, shard_values<row_store>& values) {
      if (!values.pieces.empty()) {
        read_shard(files, layout, stored, owned, values);
      }
    };
  }

  [[nodiscard]] shard_engine::loader loader_of_served(const std::string& place) const {
    return
        [place, &files = self_.node().disk()](const shard_layout& layout, shard_values<row_store>& values) {
          read_served(files, layout, place, values);
        };
  }

  void reload(const message<proto::Reload>& order, const deferred<>& call) {
    if (order.body.step() <= running().service().first_step()) {  // Another client has been first.
      call.reply();
      return;
    }
    running()
        .reload(order.body.step(), loader_of_served(order.body.checkpoint()))
        .then(
            self_,
            [this, call, order] {
              state_ = order.body.step() == engine_->service().first_step() ? order.arrays : state_;
              call.reply();
            },
            [call](const error& failure) { call.fail(failure); });
  }

  void stage(const message<proto::Stage>& request, const deferred<>& call) {
    if (is_committed() || request.body.term() < term_) {
      fail(errc::invalid_state, "{}",
           is_committed() ? "the parameters are initialised already" : "another client has been elected");
    }
    term_ = request.body.term();
    engine_.reset();
    proto::Resume order;
    *order.mutable_service() = request.body.service();
    *order.mutable_stored() = request.body.stored();
    order.set_shard(request.body.shard());
    const auto fill = [parts = request.arrays](const shard_layout& layout, shard_values<row_store>& values) {
      shard_store::fill(layout, parts, values);
    };
    const shard_engine::loader given = request.body.has_stored() ? loader_of(order) : fill;
    shard_engine::start(self_, order,
                        request.body.served().empty() ? given : loader_of_served(request.body.served()))
        .then(
            self_,
            [this, call, number = ++stagings_](std::shared_ptr<shard_engine> started) {
              if (is_committed() || number != stagings_) {
                call.fail({errc::invalid_state, "a later initialisation has replaced this one"});
                return;
              }
              engine_ = std::move(started);
              call.reply();
            },
            [call](const error& failure) { call.fail(failure); });
  }

  /// Ends the initialisation of a plain service, unless it has ended.
  void commit(std::uint64_t service) {
    if (!clients_ || (is_committed() && !engine_)) {
      return;
    }
    if (!engine_ || engine_->service().generation().service() != service) {
      fail(errc::invalid_state,
           "this shard does not hold that initialisation; every client must list the same shards");
    }
    if (!is_committed()) {
      phase_ = phase::running;
      clients_->open(*engine_);
      if (engine_->service().has_controller()) {
        follow(engine_->service());
      }
      answer_describers();
    }
  }

  /// A plain service is beyond recovery when its controller ends.
  void follow(const result<proto::Service>& service) {
    has_controller_ = true;
    if (!is_committed()) {
      phase_ = phase::reported;
      clients_.value().close_election();
    }
    future_from([&] { return follow_controller(self_, service.value(), own_address()); })
        .then(
            self_, [] {},
            [this](const error& cause) {
              broken_ = cause;
              halt(cause, [] {});
              take_waiting();
              clients_.value().give_up();
            });
  }

  void describe(const proto::Describe& request, const deferred<proto::Service>& call) {
    if (broken_) {
      call.fail(*broken_);
    } else if (request.has_after() ? !has_controller_ : !is_committed() && !request.wait()) {
      call.fail({errc::invalid_state, request.has_after() ? "the service keeps no copies"
                                                          : "the parameters are not initialised yet"});
    } else if (phase_ != phase::running || (request.has_after() && generation_ <= request.after())) {
      describing_.emplace_back(request, call);
    } else {
      call.reply({engine_->service(), state_});
    }
  }

  void answer_describers() {
    for (const auto& [request, call] : std::exchange(describing_, {})) {
      describe(request, call);
    }
  }

  void halt(const error& cause, std::function<void()> done) {
    tallies_.dismiss(cause);
    if (clients_) {
      clients_->serve_with(nullptr);
    }
    phase_ = phase_ == phase::running ? phase::halted : phase_;
    engine_ ? engine_->halt(cause, std::move(done)) : done();
  }

  void report(const proto::AskHoldings& request, const deferred<proto::Holdings>& call) {
    phase_ = phase::reported;
    const auto send = [this, call, with_service = request.with_service()](proto::Holdings holdings) {
      if (with_service && engine_) {
        *holdings.mutable_service() = engine_->service();
      }
      if (clients_ && engine_) {
        clients_->describe(holdings, engine_->records());
      }
      call.reply({std::move(holdings), state_});
    };
    engine_ ? engine_->report(send) : send({});
  }

  [[nodiscard]] future<void> resume(const message<proto::Resume>& in) {
    const proto::Resume& order = in.body;
    state_ = in.arrays;
    const bool is_new = !engine_;
    if (!clients_ && engine_ &&
        (order.shard() < 0 ||
         engine_->service().generation().service() != order.service().generation().service())) {
      engine_.reset();
    }
    future<void> ready = future_from([&] {
      if (engine_ || order.shard() < 0) {
        return engine_ ? engine_->resume(order) : ready_future();
      }
      future<std::shared_ptr<shard_engine>> started =
          order.has_first_weights()
              ? start_from_trainer(self_, order)
              : shard_engine::start(self_, order, order.has_stored() ? loader_of(order) : nullptr);
      return started.then(self_, [this](std::shared_ptr<shard_engine> made) { engine_ = std::move(made); });
    });
    return ready.then_result(self_, [this, order, is_new](const result<void>& outcome) {
      generation_ = order.service().generation().number();
      phase_ = outcome && engine_ ? phase::running : phase::reported;
      if (phase_ == phase::running) {
        if (clients_) {
          clients_->resume(order, *engine_, is_new);
        }
        engine_->advance();
      }
      take_waiting();
      return outcome;
    });
  }

  /// Takes the requests that have waited for this generation, or for one that will not come.
  void take_ahead() {
    for (auto& [number, retry] : std::exchange(ahead_, {})) {
      if (is_ahead(number)) {
        ahead_.emplace_back(number, std::move(retry));
      } else {
        retry();
      }
    }
  }

  void take_waiting() {
    take_ahead();
    answer_describers();
  }

  [[nodiscard]] future<void> probe(const proto::Probe& request) {
    return self_.node().offload(
        [request, &files = self_.node().disk()] {
          if (!std::ranges::equal(files.read_all(request.file()),
                                  std::as_bytes(std::span{request.contents()}))) {
            refuse("its {} is another job's", request.file());
          }
        },
        offload_start::at_once);
  }

  actor_context& self_;
  phase phase_ = phase::blank;
  std::int64_t generation_ = 0;
  std::int64_t next_generation_ = 0;  // As the last halt has said.
  std::shared_ptr<shard_engine> engine_;
  std::vector<std::pair<std::int64_t, std::function<void()>>> ahead_;  // Requests of later generations.
  tally_sheet tallies_;
  bool has_controller_;

  // Of a plain service.
  std::optional<client_desk> clients_;
  std::int64_t term_ = 0;
  std::int64_t stagings_ = 0;
  std::vector<array> state_;
  std::optional<error> broken_;  // Why it is beyond recovery.
  std::vector<std::pair<proto::Describe, deferred<proto::Service>>> describing_;
};

}  // namespace

void check_trainers(const proto::Service& service, int trainers) {
  if (service.trainers() != trainers) {
    refuse("the service has {} trainers, and this client counts {}", service.trainers(), trainers);
  }
}

shard_actor spawn_shard(node& home) {
  return spawn<shard_state>(home, nullptr);
}

shard_actor spawn_service_shard(node& home, std::function<void()> on_deserted) {
  return spawn<shard_state>(home, std::move(on_deserted));
}

}  // namespace troupe
