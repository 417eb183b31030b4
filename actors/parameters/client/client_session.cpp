#include <troupe/actors/parameters/client/client_session.hpp>
#include <troupe/actors/parameters/client/row_requests.hpp>
#include <troupe/actors/parameters/client/shard_finder.hpp>
#include <troupe/actors/parameters/shard/optimizer.hpp>
#include <troupe/actors/parameters/shard/record_log.hpp>
#include <troupe/messages/text/fail.hpp>

namespace troupe {

namespace {

/// How long a node stays for the pushes of a client that has gone. Votes may wait for other trainers.
constexpr duration parting_limit = std::chrono::seconds{10};

}  // namespace

parameter_client::session::session(std::shared_ptr<shard_set> shards, const client_options& options)
    : shards_{std::move(shards)},
      connection_{std::make_shared<service_connection>(shards_)},
      selector_{options.selector},
      trainer_ranks_{default_trainer_ranks(home(), options)},
      devices_{home()},
      copier_{home()},
      results_on_{copier_.place_named(options.arrays_on)},
      gradient_buffers_{shards_->make_pool()},
      result_buffers_{shards_->make_pool()} {}

future<void> parameter_client::session::attach(const std::optional<error>& missing) {
  return connection_->open(missing).then_result([self = shared_from_this()](const result<void>& outcome) {
    if (!outcome) {
      self->detach(false);
    }
    outcome.value();
    for (const proto::Attached& known : self->connection_->greetings()) {
      self->last_number_ = std::max({self->last_number_, known.last_number(), known.next_number() - 1});
      if (known.last_id() > self->last_push_) {
        self->last_push_ = known.last_id();
        self->numbers_ = {{known.last_id(), known.last_number()}};
      }
    }
  });
}

void parameter_client::session::detach(bool stays) {
  const auto tell = [this, stays] {
    left_ = true;
    return connection_->detach(stays, last_sent_);
  };
  // A shard that has heard this has all earlier pushes. The node stays for that, and to carry their votes.
  const bool has_pushes = unanswered_.use_count() > 1;
  future<void> told = held_back_ > 0 && (stays || has_pushes) ? in_turn(stays, tell) : tell();
  if (has_pushes) {
    home().stay_until(
        told.then([shards = shards_] { return shards->votes_carried(); }).within(parting_limit));
  }
}

future<round_trip> parameter_client::session::push(const std::vector<gradient>& gradients,
                                                   const std::vector<std::string>& names,
                                                   const push_options& options, bool may_borrow) {
  return push(options, names, [&](exchange& request) {
    request_memory memory{copier_, gradient_buffers_};
    if (std::ranges::any_of(gradients, [](const gradient& given) { return given.values.on_gpu(); })) {
      memory.gpu = shards_->local_gpu();
    }
    if (may_borrow) {
      memory.borrow = std::bind_front(&shard_set::borrow, shards_);
    }
    add_gradients(request, shards_->contents(), gradients, shards_->trainer(), memory);
  });
}

future<void> parameter_client::session::edit_rows(const std::string& table, const key_span& keys,
                                                  const std::optional<array_view>& values) {
  return push({.weight = 0}, {},
              [&](exchange& request) {
                const row_adder adder{request, shards_->contents(), shards_->trainer(), gradient_buffers_,
                                      copier_};
                values ? adder.load(table, keys, *values) : adder.remove(table, keys);
              })
      .then([](const round_trip&) {});
}

future<round_trip> parameter_client::session::push(const push_options& options,
                                                   const std::vector<std::string>& names,
                                                   const std::function<void(exchange&)>& fill) {
  if (const std::string& served = shards_->service().body.served(); !served.empty()) {
    fail(errc::invalid_state,
         "this service is read-only, since it serves {}; a training run can go on from there", served);
  }
  if (shards_->trainer() < 0 || left_) {
    fail(errc::invalid_state, "this client cannot push: it {}", left_ ? "has left" : "is 'pull_only'");
  }
  if (std::cmp_greater(unanswered_.use_count(), record_log::remembered_pushes)) {
    fail(errc::out_of_memory, "{} pushes are unanswered; wait for one first", record_log::remembered_pushes);
  }
  const std::int64_t id = options.id.value_or(last_push_ + 1);
  check_weight("a push", options.weight);
  if (id < 1) {
    refuse("a push's id must be at least 1, not {}", id);
  }
  const catalog& contents = shards_->contents();
  exchange request;
  proto::Push& body = *request.body.mutable_push();
  body.set_id(id);
  body.set_number(number_of(id));
  const consistency mode = consistency_of(contents.wire());
  body.add_streams(mode.is_sync() ? 0 : shards_->trainer());
  if (!mode.is_sync() && mode != consistency::async()) {
    body.set_lead(mode.lag());
  }
  body.add_partials()->set_position(shards_->trainer());
  body.mutable_partials(0)->set_weight(options.weight);
  const std::int64_t number = body.number();
  add_settings(body, contents, number - 1, options.settings, devices_.operators());
  fill(request);
  future<round_trip> sent = send(std::move(request), names);
  last_push_ = std::max(last_push_, id);
  last_number_ = std::max(last_number_, number);
  last_sent_ = std::max(last_sent_, number);
  numbers_.emplace(id, number);
  if (std::ssize(numbers_) > record_log::remembered_pushes) {
    numbers_.erase(numbers_.begin());
  }
  return sent;
}

std::int64_t parameter_client::session::pushes() const {
  return std::max(last_number_, shards_->service().body.first_step());
}

std::int64_t parameter_client::session::number_of(std::int64_t id) const {
  if (id > last_push_) {
    return pushes() + 1;
  }
  const auto known = numbers_.find(id);
  if (known == numbers_.end()) {
    refuse("push {} is below {}, and repeats none of the last {}", id, last_push_,
           record_log::remembered_pushes);
  }
  return known->second;
}

future<round_trip> parameter_client::session::send(exchange request, const std::vector<std::string>& names) {
  std::vector<int> asked =
      add_pull(request, shards_->contents(), names, {copier_, result_buffers_, results_on_});
  const proto::Pull pull = request.body.pull();
  auto token = request.body.has_push() ? unanswered_ : nullptr;
  return connection_->send(std::move(request), std::move(token))
      .then_result([self = shared_from_this(), pull,
                    asked = std::move(asked)](const result<message<proto::Exchanged>>& answer) {
        const proto::Outcome& outcome = answer.value().body.outcome();
        return round_trip{
            {outcome.weight(), outcome.has_norm() ? std::optional{outcome.norm()} : std::nullopt,
             outcome.skipped()},
            read_pull(answer.value(), pull, self->shards_->contents(), asked)};
      });
}

future<std::vector<pulled>> parameter_client::session::pull(const std::vector<std::string>& names) {
  return send({}, names).then_result(
      [](result<round_trip> made) { return std::move(made.value().parameters); });
}

future<std::vector<pulled>> parameter_client::session::pull_rows(std::span<const row_request> requests) {
  return connection_->send(pull_of_rows(shards_->contents(), requests))
      .then_result([carrier = copier_, gpu = results_on_](const shard_set::reply& answer) {
        std::vector<pulled> all;
        for (const array& rows : answer.value().arrays) {
          all.push_back({gpu ? carrier.copy_of(rows, gpu) : rows,
                         answer.value().body.versions(static_cast<int>(all.size()))});
        }
        return all;
      });
}

future<std::filesystem::path> parameter_client::session::save(const std::string& state) {
  const proto::Service& service = shards_->service().body;
  if (!service.has_folder()) {
    fail(errc::invalid_state,
         "only a service that was initialised with a folder for checkpoints can be saved");
  }
  if (shards_->trainer() < 0) {
    fail(errc::invalid_state, "a checkpoint is of a trainer's pushes, and this client is 'pull_only'");
  }
  const std::int64_t step = pushes();
  if (!writer_) {
    writer_ = checkpoint_writer::share(home(), service.folder(), service.catalog());
  }
  if (step == writer_->newest_step() && !left_) {
    fail(errc::invalid_state, "step {} has been saved already", step);
  }
  if (connection_->is_recovering()) {
    return connection_->recover(generation_over(), shards_->generation())
        .then([self = shared_from_this(), state] { return self->save(state); });
  }
  return writer_
      ->finish_save(writer_->start_save(*shards_, step, left_),
                    {array::copy_of(state), array{std::vector<double>{}}})
      .then_result([self = shared_from_this(), state, step,
                    generation = shards_->generation()](const result<std::filesystem::path>& saved) {
        // After a later push the shards no longer have what was to be saved.
        if (saved || self->pushes() != step) {
          return ready_future(saved);
        }
        return self->connection_->recover(saved.failure(), generation).then([self, state] {
          return self->save(state);
        });
      });
}

}  // namespace troupe
