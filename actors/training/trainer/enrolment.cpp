#include <troupe/actors/parameters/client/shard_finder.hpp>
#include <troupe/actors/parameters/shard/shard.hpp>
#include <troupe/actors/training/director/run_parts.hpp>
#include <troupe/actors/training/trainer/enrolment.hpp>
#include <troupe/actors/training/training.hpp>
#include <troupe/messages/schemas/failure.hpp>
#include <troupe/messages/text/fail.hpp>
#include <troupe/runtime/loop/environment.hpp>
#include <troupe/runtime/node/job_view.hpp>

#include <memory>
#include <utility>
#include <vector>

namespace troupe {

future<void> enrolment::start(describer describe, std::optional<bool> saves) {
  const node_lock lock{home_};
  if (home_.options().topology == topology::star && home_.size() > 1) {
    refuse("the members of a training run need links to each other, so they cannot form a star");
  }
  auto& parts = *own_run_parts(home_).mutable_by_run();
  run_ = static_cast<int>(parts.size()) + 1;
  parts[run_] = {};
  const shard_actor shard = spawn_shard(home_);
  offer_to_readers(home_, shard);
  const auto self = shared_from_this();
  const auto enrol_with = [self, describe = std::move(describe), shard](const director_actor& found) {
    const promise<> over{self->home_};
    describe([self, found, over, shard](proto::Enrol request) {
      *request.mutable_shard() = address_of(self->home_, shard);
      self->enrol_at(found, std::move(request)).on_ready([over](const result<void>& outcome) {
        over.complete(outcome);
      });
    });
    return over.get_future();
  };
  return across_heads(home_,
                      [self, enrol_with] { return find_director(self->home_, self->run_).then(enrol_with); })
      .then_result([self, shard, deferrals = defer_signals(saves)](const result<void>& outcome) mutable {
        self->conclude(outcome);
        deferrals.clear();
        withdraw_from_readers(self->home_, shard);
        std::ignore = stop_async(self->home_, shard);
        outcome.value();
      });
}

future<void> enrolment::enrol_at(const director_actor& found, proto::Enrol request) {
  director_ = found;
  *request.mutable_member() = job_view::of(home_).self();
  request.set_timeout_nanoseconds(home_.options().timeout.count());
  future<void> over = call_async(home_, found, message<proto::Enrol>{std::move(request)}, no_time_limit);
  for (auto next = said_.begin(); next != said_.end();) {
    const auto own = next++;
    own->say(own);
  }
  if (job_view::of(home_).log().term() > 0) {
    message<proto::CaughtUp> notice;
    notice.body.set_node(home_.id());
    send(home_, found, std::move(notice));
  }
  return over.then_result([self = shared_from_this()](const result<void>& outcome) {
    self->director_ = outcome ? self->director_ : director_actor{};
    outcome.value();
  });
}

void enrolment::conclude(const result<void>& outcome) {
  dismissal_ = outcome ? error{errc::cancelled, "the run has ended"} : outcome.failure();
  if (has_spoken_of_saving_ && !outcome) {  // The signal may end the process before its loop hears of this.
    home_.log(log_level::warning, outcome.failure().what(), "trainer");
  }
  if (!home_.has_left()) {
    *(*own_run_parts(home_).mutable_by_run())[run_].mutable_end() =
        outcome ? proto::Failure{} : to_proto(*dismissal_);
  }
  for (const utterance& unanswered : std::exchange(said_, {})) {
    if (unanswered.fail) {
      unanswered.fail(*dismissal_);
    }
  }
}

void enrolment::add(std::function<void(position)> say, std::function<void(const error&)> fail) {
  if (dismissal_) {
    if (fail) {
      fail(*dismissal_);
    }
    return;
  }
  const auto own = said_.insert(said_.end(), {std::move(say), std::move(fail)});
  if (director_) {
    own->say(own);
  }
}

future<message<proto::LoopState>> enrolment::meet(const proto::Meet& request) {
  using answer = message<proto::LoopState>;
  const node_lock lock{home_};
  const promise<answer> over{home_};
  const auto attend = [this, request, over](position own) {
    call_async(home_, director_, message<proto::Meet>{request}, no_time_limit)
        .on_ready([self = shared_from_this(), over, own](result<answer> outcome) {
          // Any failure is followed by the end of this part, or by another director.
          if (outcome && !self->dismissal_) {
            self->said_.erase(own);
            over.complete(std::move(outcome));
          }
        });
  };
  add(attend, [over](const error& cause) { over.complete(cause); });
  return over.get_future();
}

future<message<proto::Keepers>> enrolment::ask_for_keepers() {
  return across_heads(home_, [&home = home_, run = run_] {
    return find_director(home, run).then([&home](const director_actor& found) {
      return call_async(home, found, message<proto::AskKeepers>{});
    });
  });
}

std::vector<std::shared_ptr<void>> enrolment::defer_signals(std::optional<bool> saves) {
  const auto leave = [this] {
    message<proto::Leave> notice;
    // A scheduler that ends rank 0 means to end the job.
    notice.body.set_node(job_view::of(home_).settings().holds_head ? 0 : home_.id());
    tell(std::move(notice));
  };
  const auto on_interrupt = [this, leave, saves](bool again) {
    if (again) {
      message<proto::EndTraining> notice;
      notice.body.set_node(home_.id());
      notice.body.set_at_once(true);
      *notice.body.mutable_cause() = to_proto(error{errc::cancelled, "the run was interrupted twice"});
      tell(std::move(notice));
      return;
    }
    if (saves && home_.local_rank() == 0 && !std::exchange(has_spoken_of_saving_, true)) {
      home_.log(log_level::warning, saving_at_interrupt, "trainer");
    }
    leave();
  };
  std::vector<std::shared_ptr<void>> deferrals{environment_of(home_).defer_termination(leave)};
  if (saves.value_or(true)) {
    deferrals.push_back(environment_of(home_).defer_interrupt(on_interrupt));
  }
  return deferrals;
}

future<void> host_shard_async(node& home) {
  return future_from([&] {
    future<void> over =
        std::make_shared<enrolment>(home)->start([](const auto& enrol) { enrol({}); }, std::nullopt);
    return over.then_result([](const result<void>& outcome) {
      // Neither leaving nor a loop that ends early is a failure of this node's.
      if (!outcome && outcome.failure().code() != errc::cancelled) {
        outcome.value();
      }
    });
  });
}

}  // namespace troupe
