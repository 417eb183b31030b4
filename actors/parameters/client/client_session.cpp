#include <troupe/actors/parameters/client/client_session.hpp>
#include <troupe/actors/parameters/client/shard_finder.hpp>
#include <troupe/actors/parameters/shard/optimizer.hpp>
#include <troupe/actors/parameters/shard/round_table.hpp>
#include <troupe/messages/text/fail.hpp>

namespace troupe {

namespace {

/// How long a node stays for the pushes of a client that has gone. Votes may wait for other trainers.
constexpr duration parting_limit = std::chrono::seconds{10};

}  // namespace

parameter_client::session::session(std::shared_ptr<shard_set> shards, const client_options& options)
    : shards_{std::move(shards)},
      selector_{options.selector},
      trainer_ranks_{default_trainer_ranks(home(), options)},
      devices_{home()},
      copier_{home()},
      results_on_{copier_.place_named(options.arrays_on)},
      gradient_buffers_{shards_->make_pool()},
      result_buffers_{shards_->make_pool()} {
  id_.set_node(home().id());
  id_.set_number(home().random_number());
}

future<void> parameter_client::session::attach() {
  message<proto::Attach> request;
  *request.body.mutable_client() = id_;
  request.body.set_trainer(shards_->trainer());
  request.body.set_trainers(shards_->trainers());
  std::vector<future<message<proto::Attached>>> replies;
  for (const shard_set::member& shard : shards_->members()) {
    replies.push_back(call_async(home(), shard.actor, request));
  }
  return when_all(std::move(replies)).then_result([self = shared_from_this()](const auto& all) {
    if (!all) {
      self->detach(false);
    }
    for (const message<proto::Attached>& attached : all.value()) {
      self->last_push_ = std::max(self->last_push_, attached.body.last_push());
      self->pushes_ = std::max(self->pushes_, attached.body.pushes());
    }
  });
}

void parameter_client::session::detach(bool stays) {
  const auto tell = [this, stays] {
    message<proto::Detach> notice;
    *notice.body.mutable_client() = id_;
    notice.body.set_stays(stays);
    std::vector<future<void>> heard;
    for (const shard_set::member& shard : shards_->members()) {
      heard.push_back(call_async(home(), shard.actor, notice));
    }
    left_ = true;
    return when_all(std::move(heard));
  };
  // A shard that has heard this has all earlier pushes. The node stays for that, and to carry their votes.
  const bool has_pushes = unanswered_.use_count() > 1;
  future<void> told = held_back_ > 0 && (stays || has_pushes) ? in_turn(stays, tell) : tell();
  if (has_pushes) {
    home().stay_until(
        told.then([shards = shards_] { return shards->votes_carried(); }).within(parting_limit));
  }
}

future<bool> parameter_client::session::stand() {
  message<proto::Elect> request;
  *request.body.mutable_client() = id_;
  return call_async(home(), shards_->members().front().actor, request)
      .waiting_for("the client that initialises the parameters to call finish_init")
      .then_result([self = shared_from_this()](const auto& elected) {
        const std::int64_t term = elected.value().body.term();
        if (term > 0) {
          self->draft_.emplace(term, catalog_builder{self->devices_.operators(), {}, std::nullopt});
        }
        return term > 0;
      });
}

parameter_client::session::draft& parameter_client::session::drafting() {
  if (!draft_) {
    fail(errc::invalid_state, "{}",
         shards_->is_described() ? "the parameters are initialised already"
                                 : "only a client whose begin_init has returned true may initialise");
  }
  return *draft_;
}

void parameter_client::session::add(const std::string& name, const array_view& values,
                                    const std::optional<optimizer_options>& optimizer) {
  draft& own = drafting();
  array copy = copier_.copy_of(values);
  own.builder.add(name, values.spec(), optimizer);
  own.values.emplace(name, std::move(copy));
}

future<void> parameter_client::session::install(const service_options& options) {
  const draft& own = drafting();
  proto::Service service;
  if (options.snapshot_interval && *options.snapshot_interval <= duration{}) {
    refuse("the option 'snapshot_interval' must be above 0");
  }
  service.set_snapshot_nanoseconds(options.snapshot_interval.value_or(duration{}).count());
  service.mutable_trainer_ranks()->Add(trainer_ranks_.begin(), trainer_ranks_.end());
  proto::Catalog& wire = *service.mutable_catalog() =
      own.builder.finish(options.consistency, options.clip_norm, options.non_finite);
  // Parameters that one operator can update come together.
  std::stable_sort(wire.mutable_parameters()->pointer_begin(), wire.mutable_parameters()->pointer_end(),
                   [](const auto* left, const auto* right) {
                     return std::pair{left->spec().type(), left->optimizer()} <
                            std::pair{right->spec().type(), right->optimizer()};
                   });
  std::vector<array> values;
  for (const proto::Catalog::Parameter& entry : wire.parameters()) {
    values.push_back(own.values.at(entry.name()));
  }

  const auto self = shared_from_this();
  const auto install = [self, service, term = own.term,
                        device = options.shard_device](const shard_set::source& from) mutable {
    const manifest* found = self->writer_ ? self->writer_->found() : nullptr;
    service.set_first_step(found != nullptr ? found->step : 0);
    return self->shards_->install(service, term, device, from);
  };
  writer_ = options.checkpoints.folder.empty()
                ? nullptr
                : std::make_shared<checkpoint_writer>(home(), settled(options.checkpoints, home().disk()));
  future<shard_set::source> from =
      !writer_ ? ready_future<shard_set::source>(shard_set::source{.values = values})
               : writer_->open().then([self, wire, values, opened = writer_] {
                   return opened->check_seen_by(self->shards_->members()).then([opened, wire, values] {
                     opened->expect(wire, 0, {});
                     return opened->resume(values);
                   });
                 });
  return from.then(install).then_result([self](const result<void>& outcome) {
    if (!outcome) {
      self->writer_.reset();
      throw outcome.failure().during("initialising the parameters");
    }
    self->draft_.reset();
  });
}

future<round_trip> parameter_client::session::push(const std::vector<gradient>& gradients,
                                                   const std::vector<std::string>& names,
                                                   const push_options& options, bool may_borrow) {
  check_told();
  if (shards_->trainer() < 0 || left_) {
    fail(errc::invalid_state, "this client cannot push: it {}", left_ ? "has left" : "is 'pull_only'");
  }
  if (std::cmp_greater(unanswered_.use_count(), round_table::remembered_pushes)) {
    fail(errc::out_of_memory, "{} pushes are unanswered; wait for one first", round_table::remembered_pushes);
  }
  const std::int64_t id = options.id.value_or(last_push_ + 1);
  check_weight("a push", options.weight);
  if (id < 1) {
    refuse("a push's id must be at least 1, not {}", id);
  }
  const catalog& contents = *shards_->contents();
  exchange request;
  proto::Push& body = *request.body.mutable_push();
  body.set_id(id);
  body.add_partials()->set_position(shards_->trainer());
  body.mutable_partials(0)->set_weight(options.weight);
  const bool is_new = id > last_push_;
  add_settings(body, contents,
               shards_->service().body.first_step() + std::max<std::int64_t>(pushes_ - (is_new ? 0 : 1), 0),
               options.settings, devices_.operators());
  request_memory memory{copier_, gradient_buffers_};
  if (std::ranges::any_of(gradients, [](const gradient& given) { return given.values.on_gpu(); })) {
    memory.gpu = shards_->local_gpu();
  }
  if (may_borrow) {
    memory.borrow = std::bind_front(&shard_set::borrow, shards_);
  }
  add_gradients(request, contents, gradients, shards_->trainer(), memory);
  future<round_trip> sent = send(std::move(request), names);
  last_push_ = std::max(last_push_, id);
  pushes_ += is_new ? 1 : 0;
  return sent;
}

error parameter_client::session::take_rollback() {
  const proto::Service& service = shards_->service().body;
  if (std::exchange(generation_, service.generation()) != service.generation()) {
    pushes_ = 0;
  }
  return make_error(errc::rolled_back, "{}; the parameters have gone back to version {}", service.cause(),
                    service.version());
}

void parameter_client::session::check_told() {
  if (generation_ != shards_->service().body.generation()) {
    throw take_rollback();
  }
}

future<message<proto::Exchanged>> parameter_client::session::transfer(exchange request,
                                                                      std::shared_ptr<const void> kept) {
  using answer = result<message<proto::Exchanged>>;
  future<message<proto::Exchanged>> sent = shards_->send(std::move(request), std::move(kept));
  if (shards_->service().body.snapshot_nanoseconds() == 0) {
    return sent;
  }
  const auto self = shared_from_this();
  const auto tell = [self](const result<void>& followed) -> message<proto::Exchanged> {
    followed.value();
    throw self->take_rollback();
  };
  return sent.then_result([](answer outcome) { return std::optional{std::move(outcome)}; })
      .then([self, tell, id = shards_->service().body.id()](std::optional<answer> outcome) {
        return *outcome || outcome->failure().code() != errc::lost_peer
                   ? ready_future(std::move(*outcome))
                   : self->shards_->follow(id).then_result(tell);
      });
}

future<round_trip> parameter_client::session::send(exchange request, const std::vector<std::string>& names) {
  std::vector<int> asked =
      add_pull(request, *shards_->contents(), names, {copier_, result_buffers_, results_on_});
  const proto::Pull pull = request.body.pull();
  auto token = request.body.has_push() ? unanswered_ : nullptr;
  return transfer(std::move(request), std::move(token))
      .then_result([self = shared_from_this(), pull,
                    asked = std::move(asked)](const result<message<proto::Exchanged>>& answer) {
        const proto::Outcome& outcome = answer.value().body.outcome();
        return round_trip{
            {outcome.weight(), outcome.has_norm() ? std::optional{outcome.norm()} : std::nullopt,
             outcome.skipped()},
            read_pull(answer.value(), pull, *self->shards_->contents(), asked)};
      });
}

future<std::vector<pulled>> parameter_client::session::pull(const std::vector<std::string>& names) {
  check_told();
  return send({}, names).then_result(
      [](result<round_trip> made) { return std::move(made.value().parameters); });
}

future<pulled> parameter_client::session::pull_rows(const std::string& table, array keys) {
  check_told();
  exchange request{.keys = std::move(keys)};
  request.body.mutable_pull()->set_table(shards_->contents()->table_named(table));
  return transfer(std::move(request))
      .then_result([carrier = copier_, gpu = results_on_](const result<message<proto::Exchanged>>& answer) {
        const array& rows = answer.value().arrays.at(0);
        return pulled{gpu ? carrier.copy_of(rows, gpu) : rows, answer.value().body.versions(0)};
      });
}

future<std::filesystem::path> parameter_client::session::save(const std::string& state) {
  check_told();
  if (!writer_ || draft_ || shards_->trainer() < 0) {
    fail(errc::invalid_state, "only a trainer that has initialised with a folder for checkpoints can save");
  }
  const std::int64_t step = shards_->service().body.first_step() + pushes_;
  if (step == writer_->newest_step() && !left_) {
    fail(errc::invalid_state, "step {} has been saved already", step);
  }
  return writer_->finish_save(
      checkpoint_writer::start_save(
          *shards_, writer_->folder(), step,
          left_ ? std::nullopt : std::optional{pushes_ > 0 || generation_ == 0 ? last_push_ : 0}),
      {array::copy_of(state), array{std::vector<double>{}}});
}

}  // namespace troupe
