#include <troupe/actors/training/archive.hpp>
#include <troupe/actors/training/plan.hpp>
#include <troupe/messages/fail.hpp>
#include <troupe/messages/failure.hpp>
#include <troupe/runtime/node_core.hpp>

#include <utility>

namespace troupe {

using detail::future_access;

archive::archive(actor_context& self, const proto::Enrol& first)
    : self_{self},
      options_{first.setup().folder(),
               first.setup().keep(),
               {first.plan().settings().begin(), first.plan().settings().end()}},
      plan_{std::make_shared<proto::TrainingPlan>(first.plan())} {}

/// `start` is called inside the actor, and only while the archive lives.
template <class T>
future<T> archive::in_turn(std::function<future<T>()> start) {
  const auto done = std::make_shared<detail::future_state<T>>(node_core::of(self_).home());
  const auto end = [done, held = std::weak_ptr{queue_}](result<T> outcome) {
    done->complete(std::move(outcome));
    if (const auto queue = held.lock()) {
      queue->pop_front();
      if (!queue->empty()) {
        queue->front()();
      }
    }
  };
  queue_->push_back([&self = self_, start = std::move(start), end] {
    future_access::chain(node_core::of(self).ready<void>({}), start)
        .then(self, [end](auto... value) { end(result<T>{std::move(value)...}); }, end);
  });
  if (queue_->size() == 1) {
    queue_->front()();
  }
  return future{done};
}

future<archive::newest> archive::search(std::function<std::int64_t()> default_slices) {
  if (!keeper_) {
    keeper_ = std::make_shared<checkpoint_keeper>(self_, options_);
  }
  return in_turn<newest>([keeper = keeper_, plan = plan_, default_slices = std::move(default_slices)] {
    return future_access::chain(keeper->open(), [=] {
      const manifest* found = keeper->found();
      if (plan->slices() == 0) {
        plan->set_slices(found != nullptr && found->slices > 0 ? found->slices : default_slices());
      }
      keeper->expect(plan->catalog(), plan->slices(), settings_of(*plan));
      if (const std::int64_t steps = schedule{*plan}.steps(); found != nullptr && found->step > steps) {
        refuse("the checkpoint has {} steps, and this run only {}; raise 'epochs'", found->step, steps);
      }
      return future_access::transform(
          keeper->resume({}),
          [made = newest{plan->slices(), found != nullptr ? std::optional{found->step} : std::nullopt}](
              result<shard_set::source> stored) mutable {
            made.stored = std::move(stored).value();
            return made;
          });
    });
  });
}

std::int64_t archive::last_due(std::int64_t step) const {
  const schedule steps{*plan_};
  return step == steps.steps() ? step : step - (step % steps.steps_between_saves());
}

bool archive::owes(std::int64_t step, bool is_ending) const {
  return (is_ending ? step : last_due(step)) > std::max<std::int64_t>(keeper_->newest_step(), 0);
}

future<proto::SavedCheckpoint> archive::finish(checkpoint_keeper::draft started, std::vector<array> state) {
  const std::int64_t step = started.step;
  future<std::filesystem::path> saved = in_turn<std::filesystem::path>(
      [keeper = keeper_, draft = std::make_shared<checkpoint_keeper::draft>(std::move(started)),
       state = std::move(state), is_sync = consistency_of(plan_->catalog()).is_sync()] {
        // Without sync a replay comes to other weights, which replace those of the same step.
        if (draft->step < keeper->newest_step() + (is_sync ? 1 : 0)) {
          return future_access::transform(keeper->discard(std::move(*draft)),
                                          [](const result<void>&) { return std::filesystem::path{}; });
        }
        return keeper->finish_save(std::move(*draft), state);
      });
  return future_access::transform(std::move(saved), [step](const result<std::filesystem::path>& folder) {
    proto::SavedCheckpoint outcome;
    outcome.set_step(step);
    if (folder) {
      outcome.set_folder(folder.value().string());
    } else {
      *outcome.mutable_failure() = to_proto(folder.failure());
    }
    return outcome;
  });
}

future<proto::SavedCheckpoint> archive::save(shard_set& shards, std::int64_t step, std::vector<array> state) {
  return finish(checkpoint_keeper::start_save(shards, options_.folder, step, 0), std::move(state));
}

future<proto::SavedCheckpoint> archive::publish(const message<proto::DraftWritten>& written) {
  const proto::DraftWritten& body = written.body;
  using parts = std::vector<proto::Saved>;
  return finish({body.step(), body.folder(),
                 node_core::of(self_).ready<parts>(body.has_failure()
                                                       ? result<parts>{from_proto(body.failure())}
                                                       : parts{body.shards().begin(), body.shards().end()})},
                written.arrays);
}

future<void> archive::remove_drafts() {
  return in_turn<void>([keeper = keeper_] { return keeper->remove_drafts(); });
}

}  // namespace troupe
