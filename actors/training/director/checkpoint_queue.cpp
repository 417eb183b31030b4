#include <troupe/actors/training/director/checkpoint_queue.hpp>
#include <troupe/actors/training/loop/plan.hpp>
#include <troupe/messages/schemas/failure.hpp>
#include <troupe/messages/text/fail.hpp>

#include <utility>

namespace troupe {

checkpoint_queue::checkpoint_queue(actor_context& self, const proto::Enrol& first,
                                   proto::JobRecord::Folder log)
    : self_{self},
      options_{first.setup().folder(),
               first.setup().keep(),
               {first.plan().settings().begin(), first.plan().settings().end()}},
      log_{std::move(log)},
      plan_{std::make_shared<proto::TrainingPlan>(first.plan())} {}

/// `start` is called inside the actor, and only while the queue lives.
template <class T>
future<T> checkpoint_queue::in_turn(std::function<future<T>()> start) {
  const promise<T> done{self_};
  const auto end = [done, held = std::weak_ptr{queue_}](result<T> outcome) {
    done.complete(std::move(outcome));
    if (const auto queue = held.lock()) {
      queue->pop_front();
      if (!queue->empty()) {
        queue->front()();
      }
    }
  };
  queue_->push_back(
      [&self = self_, start = std::move(start), end] { future_from(start).then_result(self, end); });
  if (queue_->size() == 1) {
    queue_->front()();
  }
  return done.get_future();
}

future<checkpoint_queue::newest> checkpoint_queue::search(std::function<std::int64_t()> default_slices) {
  if (!writer_) {
    writer_ = std::make_shared<checkpoint_writer>(self_, options_, log_);
  }
  return in_turn<newest>([writer = writer_, plan = plan_, default_slices = std::move(default_slices)] {
    return writer->open().then([=] {
      const manifest* found = writer->found();
      if (plan->slices() == 0) {
        plan->set_slices(found != nullptr && found->slices > 0 ? found->slices : default_slices());
      }
      writer->expect(plan->catalog(), plan->slices(), settings_of(*plan));
      if (const std::int64_t steps = schedule{*plan}.steps(); found != nullptr && found->step > steps) {
        refuse("the checkpoint has {} steps, and this run only {}; raise '{}'", found->step, steps,
               plan->steps() > 0 ? "steps" : "epochs");
      }
      return writer->resume({}).then_result(
          [made = newest{plan->slices(), found != nullptr ? std::optional{found->step} : std::nullopt}](
              result<shard_set::source> stored) mutable {
            made.stored = std::move(stored).value();
            return made;
          });
    });
  });
}

std::int64_t checkpoint_queue::last_due(std::int64_t step) const {
  const schedule steps{*plan_};
  return step == steps.steps() ? step : step - (step % steps.steps_between_saves());
}

future<proto::SavedCheckpoint> checkpoint_queue::save(shard_set& shards, std::int64_t step,
                                                      std::vector<array> state) {
  const auto draft = std::make_shared<checkpoint_writer::draft>(writer_->start_save(shards, step, false));
  future<std::filesystem::path> saved =
      in_turn<std::filesystem::path>([writer = writer_, draft, state = std::move(state)] {
        return writer->finish_save(std::move(*draft), state);
      });
  return saved.then_result([step](const result<std::filesystem::path>& folder) {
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

future<void> checkpoint_queue::remove_drafts() {
  return in_turn<void>([writer = writer_] { return writer->remove_drafts(); });
}

}  // namespace troupe
