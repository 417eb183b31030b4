#include <troupe/actors/parameters/client/service_connection.hpp>

namespace troupe {

service_connection::service_connection(std::shared_ptr<shard_set> shards) : shards_{std::move(shards)} {
  id_.set_node(shards_->home().id());
  id_.set_number(shards_->home().random_number());
}

future<void> service_connection::attach() {
  message<proto::Attach> request;
  *request.body.mutable_client() = id_;
  request.body.set_trainer(has_left_ ? -1 : shards_->trainer());
  request.body.set_trainers(shards_->trainers());
  request.body.set_generation(shards_->generation());
  std::vector<future<message<proto::Attached>>> replies;
  for (const shard_set::member& shard : shards_->members()) {
    replies.push_back(call_async(shards_->home(), shard.actor, request));
  }
  return when_all(std::move(replies))
      .then([self = shared_from_this(), generation = shards_->generation()](const auto& all) {
        self->attached_in_ = generation;
        self->greetings_.clear();
        std::ranges::transform(all, std::back_inserter(self->greetings_), &message<proto::Attached>::body);
      });
}

future<void> service_connection::open(const std::optional<error>& missing) {
  return missing ? recover(*missing, 0)
                 : attach().then_result([self = shared_from_this()](const result<void>& outcome) {
                     return outcome ? ready_future() : self->recover(outcome.failure(), 0);
                   });
}

future<void> service_connection::describe(bool wait) {
  return shards_->describe(wait).then_result(
      [self = shared_from_this(), generation = attached_in_](const result<void>& outcome) {
        const bool is_attached = outcome && self->attached_in_ == self->shards_->generation();
        return is_attached ? ready_future()
                           : self->recover(outcome ? generation_over() : outcome.failure(), generation);
      });
}

future<void> service_connection::detach(bool stays, std::int64_t last_number) {
  const auto self = shared_from_this();
  const auto again = [self, stays, last_number] { return self->detach(stays, last_number); };
  if (loss_) {
    return recover(*loss_, attached_in_).then_result([again](const result<void>&) { return again(); });
  }
  message<proto::Detach> notice;
  *notice.body.mutable_client() = id_;
  notice.body.set_stays(stays);
  notice.body.set_last_number(last_number);
  notice.body.set_generation(shards_->generation());
  std::vector<future<void>> heard;
  for (const shard_set::member& shard : shards_->members()) {
    heard.push_back(call_async(shards_->home(), shard.actor, notice));
  }
  return when_all(std::move(heard))
      .then_result([self, again, generation = shards_->generation()](const result<void>& outcome) {
        self->has_left_ = self->has_left_ || outcome;
        if (outcome) {
          return ready_future();
        }
        return self->recover(outcome.failure(), generation).then(again);
      });
}

future<message<proto::Exchanged>> service_connection::send(exchange request,
                                                           std::shared_ptr<const void> kept) {
  if (!shards_->service().body.has_controller()) {
    return shards_->send(std::move(request), std::move(kept));
  }
  const open_request& added = unanswered_.emplace_back(
      std::move(request), std::move(kept), promise<message<proto::Exchanged>>{shards_->home()},
      std::make_shared<std::function<std::string()>>(
          [] { return "waiting for the shards to make up for a loss"; }));
  future<message<proto::Exchanged>> answer = added.done.get_future();
  added.done.set_default_limit(shards_->home().options().timeout,
                               [activity = added.activity] { return (*activity)(); });
  if (!loss_) {
    start(std::prev(unanswered_.end()));
  }
  return answer;
}

void service_connection::start(std::list<open_request>::iterator request) {
  const auto on_end = [self = shared_from_this(), request](shard_set::reply outcome) {
    --self->under_way_;
    if (!outcome && outcome.failure().code() == errc::lost_peer) {
      self->loss_ = self->loss_.value_or(outcome.failure());
    } else {
      const auto done = request->done;
      self->unanswered_.erase(request);
      done.complete(std::move(outcome));
    }
    self->reconnect_if_quiet();
  };
  ++under_way_;
  const auto activity = request->activity;
  if (const result<void> started =
          detail::attempt([&] { *activity = shards_->start(request->content, nullptr, on_end); });
      !started) {
    on_end(started.failure());
  }
}

void service_connection::copy_newest_gradients() {
  for (array& gradient : unanswered_.empty() ? std::span<array>{} : unanswered_.back().content.gradients) {
    gradient = array_view{gradient}.on_gpu() ? gradient : array::copy_of(gradient);
  }
}

future<void> service_connection::recover(const error& cause, std::int64_t failed_in) {
  if (cause.code() != errc::lost_peer ||
      (shards_->is_described() && !shards_->service().body.has_controller())) {
    return ready_future<void>(cause);
  }
  if (!loss_ && attached_in_ > failed_in && attached_in_ == shards_->generation()) {
    return ready_future();
  }
  loss_ = loss_.value_or(cause);
  future<void> recovered = awaiting_recovery_.emplace_back(shards_->home()).get_future();
  reconnect_if_quiet();
  return recovered;
}

void service_connection::reconnect_if_quiet() {
  if (!loss_ || under_way_ > 0 || std::exchange(is_reconnecting_, true)) {
    return;
  }
  const auto self = shared_from_this();
  future<void> followed = attached_in_ == shards_->generation() ? shards_->follow() : ready_future();
  followed.on_ready([self](const result<void>& moved) {
    if (!moved) {
      self->end_recovery(moved.failure().code() == errc::invalid_state ? self->loss_.value()
                                                                       : moved.failure());
      return;
    }
    self->attached_in_ = self->shards_->generation();
    self->shards_->reach_newcomers()
        .then([self] { return self->attach(); })
        .on_ready([self](const result<void>& attached) {
          self->is_reconnecting_ = false;
          if (!attached && attached.failure().code() == errc::lost_peer) {
            self->reconnect_if_quiet();
          } else {
            self->end_recovery(attached);
          }
        });
  });
}

void service_connection::end_recovery(const result<void>& outcome) {
  loss_.reset();
  is_reconnecting_ = false;
  const std::vector<promise<>> waiting = std::exchange(awaiting_recovery_, {});
  if (outcome) {
    ++under_way_;  // So that a request which fails at once starts no recovery among the others.
    for (auto request = unanswered_.begin(); request != unanswered_.end();) {
      start(request++);
    }
    --under_way_;
    reconnect_if_quiet();
  } else {
    std::ranges::for_each(std::exchange(unanswered_, {}),
                          [&](const open_request& one) { one.done.complete(outcome.failure()); });
  }
  std::ranges::for_each(waiting, [&](const promise<>& one) { one.complete(outcome); });
}

}  // namespace troupe
