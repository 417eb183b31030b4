#pragma once

#include <troupe/actors/training/loop/step_meter.hpp>
#include <troupe/actors/training/loop/training_state.hpp>
#include <troupe/actors/training/trainer/trainer.hpp>
#include <troupe/messages/text/fail.hpp>
#include <troupe/runtime/watch/node_status.hpp>
#include <troupe/runtime/watch/timeline.hpp>

#include <algorithm>
#include <atomic>
#include <mutex>

namespace troupe {

/// The node stays until the director has heard of it. Else its leaving would look like a loss. With
/// `awaits_save` so does a caller that may block, since what follows a loop may read its checkpoint.
void end_run(node& home, const trainer_actor& trainer, const result<void>& outcome, bool awaits_save = false);

/// Joins a loop's state to its trainer.
struct training::client : std::enable_shared_from_this<client> {
  /// The runs of one node. A newcomer takes up the program where one run has admitted it, so each of the
  /// others has to admit it at its next step.
  struct run_list {
    std::mutex mutex;
    std::vector<client*> runs;
    std::vector<std::uint64_t> first_trainers;  ///< Of the run that has started last.

    [[nodiscard]] static std::shared_ptr<run_list> of(node& home) {
      static const node_local<std::shared_ptr<run_list>> lists;
      const node_lock lock{home};
      std::shared_ptr<run_list>& own = lists.on(home);
      return own ? own : own = std::make_shared<run_list>();
    }

    [[nodiscard]] trainer_setup::other_runs seen_from_next() {
      const std::lock_guard guard{mutex};
      return {std::ranges::any_of(runs, [](const client* run) { return !run->state.is_admitted(); }),
              first_trainers};
    }
  };

  enum class phase : std::uint8_t { idle, waiting, failed };

  struct contacts {
    trainer_actor trainer;
    std::shared_ptr<enrolment> part;
    std::shared_ptr<loop_presence> presence;
    std::function<array(array_spec)> take_room_for_weights;
  };

  client(std::shared_ptr<node> owner, contacts started, training_state::setup given,
         const message<proto::StepTaken>& from)
      : home{std::move(owner)},
        trainer{std::move(started.trainer)},
        part{std::move(started.part)},
        presence{std::move(started.presence)},
        take_room_for_weights{std::move(started.take_room_for_weights)},
        state{std::move(given), from},
        is_traced{environment_of(*home).recorder != nullptr},
        meter{std::make_shared<step_meter>(consistency_of(state.given().plan.catalog()).lag(), home->now())},
        source{add_status_source(*home,
                                 [watched = meter, &here = environment_of(*home)](proto::NodeStatus& status) {
                                   watched->describe(status, here.now());
                                 })} {
    meter->resumed(state.progress(), home->now());
    state.close_step = [this] { close_step(); };
    const std::lock_guard guard{siblings->mutex};
    siblings->runs.push_back(this);
    siblings->first_trainers.assign(state.known_trainers().begin(), state.known_trainers().end());
  }

  client(const client&) = delete;
  client& operator=(const client&) = delete;

  ~client() {
    const std::lock_guard guard{siblings->mutex};
    std::erase(siblings->runs, this);
  }

  std::shared_ptr<node> home;
  trainer_actor trainer;
  std::shared_ptr<enrolment> part;
  std::shared_ptr<loop_presence> presence;
  std::function<array(array_spec)> take_room_for_weights;
  training_state state;
  bool is_traced;
  std::shared_ptr<step_meter> meter;
  std::shared_ptr<void> source;
  std::atomic<phase> now = phase::idle;
  bool alone = false;       ///< A member was lost, so the others have no part in an evaluation.
  bool is_metered = false;  ///< The meter knows that the open step's slices have ended.
  std::optional<error> closing_failure;
  std::shared_ptr<run_list> siblings = run_list::of(*home);
  std::vector<std::uint64_t> admissions;  ///< The newcomers of the other runs, under the list's mutex.

  void check_idle() const {
    if (now != phase::idle) {
      fail(errc::invalid_state, "{}",
           now == phase::failed ? "the run has failed" : "the run's last call has not finished");
    }
  }

  void record(const char* what, step_meter::stretch span, std::int64_t step) const {
    const detail::loop_guard guard{is_traced ? &environment_of(*home) : nullptr};
    if (is_traced && environment_of(*home).recorder != nullptr) {
      environment_of(*home).recorder->add("training loop", what, span.start, span.end, step);
    }
  }

  /// Calls the trainer, and gives what `use` makes of its answer.
  template <class Request, class Use>
  static auto ask(const std::shared_ptr<client>& self, message<Request> request, const Use& use) {
    self->now = phase::waiting;
    self->presence->arrive(std::is_same_v<Request, proto::Tally> ? "an evaluation" : "a step",
                           self->home->now());
    // The director keeps the time limit, since it can tell who is to blame.
    return call_async(*self->home, self->trainer, std::move(request), no_time_limit)
        .then_result([self, use](auto outcome) {
          self->presence->leave(self->home->now());
          self->now = outcome ? phase::idle : phase::failed;
          if (!outcome) {
            throw outcome.failure().during(fmt::format("step {}", self->state.progress().steps));
          }
          return use(*self, outcome.value());
        });
  }

  /// Pulls from the tables. While the run goes back to a checkpoint, it gives zeros with these specs.
  static future<std::vector<array>> read(const std::shared_ptr<client>& self, exchange pull,
                                         std::vector<array_spec> specs) {
    self->check_idle();
    if (specs.empty()) {
      return ready_future<std::vector<array>>(std::vector<array>{});
    }
    message<proto::ReadRows> request{{}, std::move(pull.keys)};
    request.body.mutable_pull()->Swap(pull.body.mutable_pull());
    return ask(self, std::move(request),
               [specs = std::move(specs)](client& own, const message<proto::RowsRead>& found) {
                 std::vector<array> arrays = found.arrays;
                 if (arrays.empty()) {
                   own.alone = true;
                   own.state.interrupt();
                   std::ranges::transform(specs, std::back_inserter(arrays), array::zeros);
                 }
                 return arrays;
               });
  }

  void end_computing() {
    if (!std::exchange(is_metered, true)) {
      record("compute", meter->pushed(state.samples_in_step(), state.slices_in_step(), home->now()),
             state.progress().steps);
      if (std::optional<proto::Pace> pace = meter->take_pace()) {
        pace->set_node(home->id());
        std::ignore = part->mention(message<proto::Pace>{std::move(*pace)});
      }
    }
  }

  /// Asks until the state is content with the answer.
  static future<void> insist(const std::shared_ptr<client>& self,
                             message<proto::TakeStep> (training_state::*make)()) {
    return ask(self, (self->state.*make)(), [make](client& own, const message<proto::StepTaken>& taken) {
      return own.state.take(taken) == training_state::turn::ask_again ? insist(own.shared_from_this(), make)
                                                                      : ready_future();
    });
  }

  /// At the end of a step's slices. Its failure is left for `next`, where a loop expects one.
  void close_step() {
    if (now == phase::idle) {
      end_computing();
      if (const result<void> closed =
              insist(shared_from_this(), &training_state::closing_request).get_result();
          !closed) {
        closing_failure = closed.failure();
        if (state.given().plan.catalog().returns_sums()) {  // The loop is about to use the sums.
          closed.value();
        }
      }
    }
  }

  void hear_of_admissions() {
    const std::lock_guard guard{siblings->mutex};
    state.expect(std::exchange(admissions, {}));
  }

  void tell_of_admissions() {
    if (const std::vector<std::uint64_t> newcomers = state.take_admitted(); !newcomers.empty()) {
      const std::lock_guard guard{siblings->mutex};
      for (client* other : siblings->runs) {
        if (other != this) {
          other->admissions.insert(other->admissions.end(), newcomers.begin(), newcomers.end());
        }
      }
    }
  }

  static future<void> send_and_take(const std::shared_ptr<client>& self, message<proto::TakeStep> request) {
    return ask(self, std::move(request), [](client& own, const message<proto::StepTaken>& taken) {
      std::ignore = own.state.take(taken);
    });
  }

  /// The first half of `next`.
  static future<void> apply_step(const std::shared_ptr<client>& self) {
    if (self->closing_failure) {
      throw error{std::exchange(self->closing_failure, std::nullopt).value()};
    }
    self->check_idle();
    training_state& state = self->state;
    if (!state.has_open_step()) {
      state.begin();
      const std::optional<message<proto::TakeStep>> request = state.entering_request();
      return request ? send_and_take(self, *request) : ready_future();
    }
    self->hear_of_admissions();
    state.finish_step();
    self->end_computing();
    if (!state.gradients().is_adding()) {
      return insist(self, &training_state::applying_request);
    }
    self->now = phase::waiting;
    return state.gradients().once_added().then(
        [self] { return insist(self, &training_state::applying_request); });
  }

  /// The second half, which began after that many steps.
  training_step* open_step(std::int64_t steps_before) {
    alone = false;
    tell_of_admissions();
    const step_meter::stretch waited = meter->resumed(state.progress(), home->now());
    if (std::exchange(is_metered, false)) {
      record("wait", waited, steps_before);
    }
    return state.open_step();
  }
};

}  // namespace troupe
