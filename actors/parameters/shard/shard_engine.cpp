#include <troupe/actors/devices/cards/card_loans.hpp>
#include <troupe/actors/parameters/shard/shard_engine.hpp>
#include <troupe/messages/text/fail.hpp>
#include <troupe/runtime/links/data_plane.hpp>

namespace troupe {

std::vector<int> shard_engine::pieces_at(const proto::Service& service, int place, bool only_owned) {
  std::vector<int> pieces;
  const int first = service.catalog().returns_sums() && !only_owned ? service.dense_pieces() : 0;
  for (int piece = first; piece < service.placement_size(); ++piece) {
    const auto& holders = service.placement(piece).holders();
    if (only_owned ? holders[0] == place : std::ranges::count(holders, place) > 0) {
      pieces.push_back(piece);
    }
  }
  return pieces;
}

future<device> shard_engine::open_device(actor_context& self, const proto::Service& service, bool stands_in) {
  const device_manager devices{self};
  const std::vector<std::string> types = shard_work::operator_types(catalog{service.catalog()});
  const int rank = self.node().rank();
  std::string name = shard_device_on(self.node().id(), service);
  // The name is meant for the shards' own nodes. Every device gives the same bits, so any will do for a
  // stand-in.
  const device_name wanted = device_name::parse(name);
  if (stands_in && (wanted.task.value_or(rank) != rank ||
                    !detail::attempt([&] { return devices.local().place(wanted, types); }))) {
    name.clear();
  }
  return devices.open_async(name, types).then([name, rank](const device& opened) {
    if (!device_session::of(opened).is_local()) {
      refuse("a shard's device must be on its own node, and '{}' is not on rank {}", name, rank);
    }
    return opened;
  });
}

future<std::shared_ptr<shard_engine>> shard_engine::start(actor_context& self, const proto::Resume& order,
                                                          loader load) {
  const proto::Service& service = order.service();
  const device_manager devices{self};
  const auto layout = std::make_shared<const shard_layout>(service, devices.operators());
  const auto values = std::make_shared<shard_values<row_store>>(shard_store::blank(
      *layout, service, load ? pieces_at(service, order.shard(), false) : std::vector<int>{}));
  future<void> filled =
      !load ? ready_future()
            : self.node().offload([layout, values, load = std::move(load)] { load(*layout, *values); },
                                  offload_start::at_once);
  return filled
      .then(self,
            [&self, order] {
              return open_device(self, order.service(), order.service().places(order.shard()).stands_in());
            })
      .then(self, [&self, order, devices, layout, values](const device& opened) {
        const std::int64_t remembered = order.service().slices() > 0 ? 1 : record_log::remembered_pushes;
        auto made = std::make_shared<shard_engine>(
            self, piece_holder::setup{devices, opened, layout, std::move(values->tables), remembered});
        shard_work work = made->holder_.start_work();
        std::ranges::for_each(std::exchange(values->pieces, {}),
                              [&](const piece_values& piece) { made->holder_.store().add(piece, work); });
        return device_session::of(opened)
            .submit(std::move(work).finish(), no_time_limit)
            .then(self, [made, order](const auto&) {
              made->holder_.records().add(order.records());
              made->enter(order);
              return made;
            });
      });
}

shard_engine::shard_engine(actor_context& self, piece_holder::setup given)
    : self_{self}, holder_{self, std::move(given), [this] { advance(); }} {}

decltype(auto) shard_engine::with_protocol(const auto& work) {
  if (sums_) {
    return work(*sums_);
  }
  return rounds_ ? work(*rounds_) : work(steps_);
}

void shard_engine::take(message<proto::Exchange> arrived, const deferred<proto::Exchanged>& call) {
  if (arrived.body.shard() != place_) {
    refuse("this client takes shard {} for shard {}; every client must list the shards in the same order",
           place_, arrived.body.shard());
  }
  using answer = result<message<proto::Exchanged>>;
  const auto reply = [call](answer outcome) {
    outcome ? call.reply(std::move(outcome).value()) : call.fail(outcome.failure());
  };
  if (!arrived.body.has_cards() && arrivals_.empty()) {
    take_fetched(std::move(arrived), reply);
    advance();
    return;
  }
  const auto cards =
      std::make_shared<borrowed_cards>(self_, arrived.body.cards(), arrived.arrays, holder_.card());
  const auto write_and_reply = [&self = self_, cards, reply](const answer& outcome) {
    (outcome ? future_from([&] { return cards->write_targets(); }) : ready_future())
        .then_result(self, [reply, outcome](const result<void>& written) {
          reply(written ? outcome : written.failure());
        });
  };
  arrive(cards->fetch(),
         [this, arrived = std::move(arrived), write_and_reply, call](const result<void>& fetched) {
           if (const result<void> taken =
                   fetched ? detail::attempt([&] { take_fetched(arrived, write_and_reply); }) : fetched;
               !taken) {
             call.fail(taken.failure());
           }
         });
}

void shard_engine::take_fetched(message<proto::Exchange> arrived,
                                std::function<void(result<message<proto::Exchanged>>)> reply) {
  held_request held{std::make_shared<exchange>(exchange::from(std::move(arrived), holder_.layout())),
                    std::move(reply)};
  if (held.content->body.is_relayed()) {
    relay_.value().take(std::move(held));
  } else {
    with_protocol([&](auto& protocol) { protocol.take(std::move(held)); });
  }
}

void shard_engine::arrive(future<void> fetched, std::function<void(const result<void>&)> take) {
  if (arrivals_.empty() && fetched.ready()) {
    fetched.on_ready(take);
    advance();
    return;
  }
  const auto place = arrivals_.emplace_back(std::make_shared<std::function<void()>>());
  fetched.then_result(self_, [this, place, take = std::move(take)](const result<void>& outcome) {
    *place = [take, outcome] { take(outcome); };
    for (; !arrivals_.empty() && *arrivals_.front(); arrivals_.pop_front()) {
      (*arrivals_.front())();
    }
    advance();
  });
}

void shard_engine::take(message<proto::Sums> sums, const deferred<>& call) {
  future<void> fetched = sums.body.has_cards()
                             ? borrowed_cards{self_, sums.body.cards(), sums.arrays, holder_.card()}.fetch()
                             : ready_future();
  const auto hold = [this, sums = std::move(sums), call] {
    std::vector<piece_update> updates = replicator::unpack(sums, holder_.layout());
    if (sums.body.has_record()) {
      holder_.records().add(sums.body.record());
      holder_.serve(sums.body.record(), updates, {}, [call](const piece_holder::answers&) { call.reply(); });
    } else {
      steps_.take(std::move(updates));
      call.reply();
    }
  };
  arrive(std::move(fetched), [this, hold, call](const result<void>& outcome) {
    if (outcome) {
      inbox_.emplace_back(hold);
    } else {
      call.fail(outcome.failure());
    }
  });
}

void shard_engine::take(const message<proto::Copy>& copy, const deferred<>& call) {
  arrive(ready_future(),
         [this, copy, call](const result<void>&) { take_copy(copy, [call] { call.reply(); }); });
}

void shard_engine::take_copy(const message<proto::Copy>& copy, std::function<void()> done) {
  inbox_.emplace_back([this, copy, done = std::move(done)] {
    shard_work work = holder_.start_work();
    for (const piece_values& values : replicator::unpack(copy, holder_.layout())) {
      holder_.store().add(values, work);
    }
    holder_.records().add(copy.body.records());
    holder_.submit(std::move(work), done);
  });
  advance();
}

void shard_engine::take(const proto::AskVote& asked, const deferred<proto::Vote>& call) {
  std::ignore = rounds();
  arrive(ready_future(), [this, asked, call](const result<void>&) {
    if (const result<void> taken = detail::attempt([&] { rounds_.value().take(asked, call); }); !taken) {
      call.fail(taken.failure());
    }
  });
}

future<void> shard_engine::reload(std::int64_t step, loader load) {
  const std::shared_ptr<const shard_layout> layout = holder_.shared_layout();
  const auto values = std::make_shared<shard_values<row_store>>(
      shard_store::blank(*layout, service_, pieces_at(service_, place_, false)));
  return self_.node()
      .offload([layout, values, load = std::move(load)] { load(*layout, *values); }, offload_start::at_once)
      .then(self_, [this, step, values] {
        const promise<> done{self_};
        inbox_.emplace_back([this, step, values, done] {
          shard_work work = holder_.start_work();
          if (step > service_.first_step()) {  // A later one may have been loaded sooner.
            holder_.store().replace(std::move(*values), work);
            service_.set_first_step(step);
          }
          holder_.submit(std::move(work), [done] { done.complete(); });
        });
        advance();
        return done.get_future();
      });
}

void shard_engine::await_copies(const deferred<>& call) {
  awaiting_copies_.push_back(call);
  advance();
}

round_table& shard_engine::rounds() {
  if (!rounds_) {
    refuse("these shards belong to a training run");
  }
  return rounds_->rounds();
}

bool shard_engine::start_next() {
  if (!inbox_.empty()) {
    const std::function<void()> next = std::move(inbox_.front());
    inbox_.pop_front();
    next();
    return true;
  }
  replicator& followers = followers_.value();
  if (halted_by_) {
    if (followers.is_quiet() && arrivals_.empty() && !is_catching_up_ && !after_halt_.empty()) {
      relay_.value().dismiss(halted_by_.value());
      with_protocol([this](auto& protocol) { protocol.dismiss(halted_by_.value()); });
      std::ranges::for_each(std::exchange(awaiting_copies_, {}),
                            [this](const deferred<>& call) { call.fail(*halted_by_); });
      std::ranges::for_each(std::exchange(after_halt_, {}), self_.mailbox());
    }
    return false;
  }
  if (followers.has_copied_all()) {
    std::ranges::for_each(std::exchange(awaiting_copies_, {}), [](const deferred<>& call) { call.reply(); });
  }
  // A learner whose copy came after a piece's sum would lack that sum, though the trainers take it to be
  // safe.
  return followers.copy_some([this](int piece) { return !steps_.table().has_sum(piece); }) ||
         relay_.value().advance() || with_protocol([](auto& protocol) { return protocol.advance(); });
}

void shard_engine::advance() {
  // A failure here is the shard's, and no refusal of the request at hand.
  const result<void> advanced = detail::attempt([this] {
    while (!holder_.is_busy() && start_next()) {
    }
  });
  if (!advanced) {
    self_.quit(advanced);
  }
}

void shard_engine::halt(const error& cause, std::function<void()> done) {
  halted_by_ = cause;
  after_halt_.push_back(std::move(done));
  advance();
}

void shard_engine::report(std::function<void(proto::Holdings)> done) {
  const auto describe = [this, done = std::move(done)] {
    proto::Holdings made;
    for (const auto& [piece, progress] : holder_.store().pieces()) {
      proto::Holdings::Piece& held = *made.add_pieces();
      held.set_piece(piece);
      held.mutable_ledger()->Add(progress.ledger.begin(), progress.ledger.end());
    }
    holder_.records().write_to(*made.mutable_records());
    steps_.describe(made);
    done(std::move(made));
  };
  arrive(ready_future(), [this, describe](const result<void>&) { inbox_.emplace_back(describe); });
}

void shard_engine::catch_up(proto::CatchUp order, const deferred<>& call) {
  is_catching_up_ = !order.sources().empty();
  if (!is_catching_up_) {
    call.reply();
    return;
  }
  const proto::CatchUp::Source source = *order.sources().rbegin();
  order.mutable_sources()->RemoveLast();
  message<proto::AskCopy> request;
  request.body.set_piece(source.piece());
  call_async(self_, handle_at<actor<takes<proto::AskCopy, proto::Copy>>>(self_, source.shard()), request,
             no_time_limit)
      .then(
          self_,
          [this, order, call](const message<proto::Copy>& copy) {
            take_copy(copy, [this, order, call] { catch_up(order, call); });
          },
          [this, call](const error& cause) {
            is_catching_up_ = false;
            call.fail(cause);
            advance();
          });
}

void shard_engine::hand_out(int piece, const deferred<proto::Copy>& call) {
  inbox_.emplace_back([this, piece, call] {
    shard_work work = holder_.start_work();
    message<proto::Copy> copy;
    replicator::pack(holder_.store().copy_out(piece, true, work), copy);
    holder_.submit(std::move(work), [call, copy = std::move(copy)] { call.reply(copy); });
  });
  advance();
}

future<void> shard_engine::resume(const proto::Resume& order) {
  const promise<> done{self_};
  inbox_.emplace_back([this, order, done] {
    const std::vector<int> kept = pieces_at(order.service(), order.shard(), false);
    std::vector<int> dropped;
    for (const auto& [piece, progress] : holder_.store().pieces()) {
      if (!std::ranges::binary_search(kept, piece)) {
        dropped.push_back(piece);
      }
    }
    shard_work work = holder_.start_work();
    holder_.store().drop(dropped, work);
    holder_.records().add(order.records());
    holder_.submit(std::move(work), [this, order, done] {
      steps_.catch_up(order.steps(), [this, order, done] {
        enter(order);
        done.complete();
      });
    });
  });
  advance();
  return done.get_future();
}

void shard_engine::enter(const proto::Resume& order) {
  rounds_.reset();
  halted_by_.reset();
  service_ = order.service();
  place_ = order.shard();
  const std::vector<int> owned = pieces_at(service_, place_, true);
  const bool returns_sums = service_.catalog().returns_sums();
  const auto first_held =
      returns_sums ? std::ranges::lower_bound(owned, service_.dense_pieces()) : owned.begin();
  holder_.own({first_held, owned.end()}, std::ranges::any_of(service_.places(), [this](const auto& other) {
                const link* route = data_plane::of(self_).link_to(other.shard().node());
                return route != nullptr && route->shares_memory();
              }));
  std::vector<std::uint64_t> nodes;
  std::ranges::transform(service_.places(), std::back_inserter(nodes),
                         [](const auto& one) { return one.shard().node(); });
  holder_.open_mesh(std::move(nodes));
  followers_.emplace(self_, holder_, service_, place_, [this] { advance(); });
  relay_.emplace(self_, holder_, service_, [this] { advance(); });
  steps_.resume(order, *followers_);
  if (returns_sums) {
    sums_.emplace(holder_, steps_, order, std::span{owned.begin(), first_held});
  } else if (!service_.commits_steps()) {
    rounds_.emplace(holder_, *followers_, service_);
  }
}

}  // namespace troupe
