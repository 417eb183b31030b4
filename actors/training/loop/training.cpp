#include <troupe/actors/checkpoints/saving/folder.hpp>
#include <troupe/actors/devices/device_manager.hpp>
#include <troupe/actors/parameters/shard/shard_work.hpp>
#include <troupe/actors/parameters/shard/tallies.hpp>
#include <troupe/actors/training/loop/plan.hpp>
#include <troupe/actors/training/loop/step_meter.hpp>
#include <troupe/actors/training/loop/training_state.hpp>
#include <troupe/actors/training/trainer/trainer.hpp>
#include <troupe/messages/hashing/mix.hpp>
#include <troupe/messages/schemas/failure.hpp>
#include <troupe/messages/text/fail.hpp>
#include <troupe/messages/text/spelling.hpp>
#include <troupe/runtime/watch/node_status.hpp>
#include <troupe/runtime/watch/timeline.hpp>

#include <algorithm>
#include <atomic>
#include <limits>
#include <mutex>

namespace troupe {
namespace {

/// A shared buffer costs a descriptor. Only a loop that fills many slices before it reports any needs more.
constexpr int max_shared_buffers = 64;

/// The node stays until the director has heard of it. Else its leaving would look like a loss. With
/// `awaits_save` so does a caller that may block, since what follows a loop may read its checkpoint.
void end_run(node& home, const trainer_actor& trainer, const result<void>& outcome,
             bool awaits_save = false) {
  future<void> ended;
  {
    const node_lock lock{home};
    message<proto::EndTraining> end;
    if (!outcome) {
      *end.body.mutable_cause() = to_proto(outcome.failure());
    }
    ended = call_async(home, trainer, std::move(end), no_time_limit);
  }
  if (awaits_save && detail::check_may_block()) {
    std::ignore =
        detail::attempt([&] { ended.get(); });  // A simulation ends the wait if it crashes the node.
  } else {
    home.stay_until(std::move(ended));
  }
}

/// A name that leaves the GPU open means the loop's, so that no gradient crosses between cards.
std::string own_shard_device(const std::string& name, array_copier::place loop, const device_manager& devices,
                             const catalog& layout) {
  const device_name wanted = device_name::parse(name);
  const auto best =
      detail::attempt([&] { return devices.local().place(wanted, shard_work::operator_types(layout)); });
  return loop && !wanted.id && best && best.value().name.type == "GPU" ? fmt::format("gpu:{}", *loop) : name;
}

std::uint64_t checksum_of_first(const std::vector<parameter>& parameters, const array_copier& carrier) {
  std::uint64_t all = 0;
  for (const parameter& given : parameters) {
    all = mix(all, checksum_of(carrier.copy_of(given.initial).bytes()));
  }
  return all;
}

warm_start settled(const training_options& options, const checkpoint_options& checkpoints, disk& files) {
  warm_start given = options.start_from;
  given.only_tables = given.only_tables || options.own_optimizer;
  given.source = given.source.empty() ? given.source : files.resolve(given.source);
  if (!given.source.empty() &&
      (given.source / "").lexically_normal() == (checkpoints.folder / "").lexically_normal()) {
    refuse("'start_from' is this run's own folder for checkpoints; give the new run another");
  }
  return given;
}

/// The metrics of some of an evaluation's slices.
message<proto::Tally> measure(std::int64_t samples, std::int64_t batch, const share& slices,
                              const metrics_function& metrics) {
  std::vector<double> table;
  std::int64_t width = 0;
  for (std::int64_t index = slices.first; index < slices.first + slices.count; ++index) {
    const std::vector<double> row = metrics(index * batch, std::min(batch, samples - (index * batch)));
    if (index > slices.first && std::ssize(row) != width) {
      refuse("one slice gave {} metrics, and another {}", width, row.size());
    }
    width = std::ssize(row);
    table.insert(table.end(), row.begin(), row.end());
  }
  message<proto::Tally> tally{{}, {array{std::move(table)}.reshaped({slices.count, width})}};
  tally.body.set_samples(samples);
  tally.body.set_batch(batch);
  return tally;
}

}  // namespace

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
  };

  client(std::shared_ptr<node> owner, contacts started, training_state::setup given,
         const message<proto::StepTaken>& from)
      : home{std::move(owner)},
        trainer{std::move(started.trainer)},
        part{std::move(started.part)},
        presence{std::move(started.presence)},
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

future<training> training::start_async(node& home, const std::vector<parameter>& parameters,
                                       const training_options& options) {
  return future_from([&] {
    const std::shared_ptr<node> kept = home.share();
    const device_manager devices{home};
    const proto::TrainingPlan plan = make_plan(parameters, options, devices.operators());
    const catalog layout{plan.catalog()};
    const array_spec spec{element_type::float32, {layout.all_elements().size()}};
    const array_copier carrier{home};
    const array_copier::place gpu = carrier.place_named(options.arrays_on);
    if (options.stream == 0) {
      refuse("the training option 'stream' cannot be 0; CUDA's default streams are 1 and 2");
    }
    const checkpoint_options checkpoints = settled(options.checkpoints, home.disk());
    const auto allocate = [kept, carrier, gpu, spec, has_gaps = layout.has_gaps()](bool shared) {
      if (shared && !gpu) {
        return kept->allocate(spec);
      }
      array made = carrier.allocate(gpu, spec);
      if (has_gaps) {
        carrier.zero(made.writable());
      }
      return made;
    };
    training_state::setup setup{
        {.layout = layout,
         .carrier = carrier,
         .stream = options.stream,
         .weights = options.own_optimizer ? carrier.allocate(gpu, {spec.type, {1}}) : allocate(true),
         .rank = home.rank()},
        plan,
        devices.operators()};
    setup.now = [kept] { return kept->now(); };
    setup.save_state = options.save_state;
    setup.load_state = options.load_state;
    for (const parameter& given : options.own_optimizer ? std::span<const parameter>{} : parameters) {
      carrier.copy(given.initial, layout.part(setup.weights, given.name).writable());
    }
    setup.allocate_gradients = [allocate, made = 0]() mutable {
      return allocate(++made <= max_shared_buffers);
    };

    const auto own_part = std::make_shared<enrolment>(home);
    setup.announce = [kept, own_part](std::int64_t step, std::int64_t slice) {
      message<proto::AtSlice> notice;
      notice.body.set_node(kept->id());
      notice.body.set_step(step);
      notice.body.set_slice(slice);
      // From this thread, so that it is out before the slice starts.
      return own_part->mention(std::move(notice));
    };

    const auto presence = std::make_shared<loop_presence>(home);
    const trainer_actor trainer = spawn_trainer(
        home, {plan, options.shard_device, own_shard_device(options.shard_device, gpu, devices, layout),
               checkpoints, settled(options, checkpoints, home.disk()), setup.weights,
               checksum_of_first(parameters, carrier), own_part, client::run_list::of(home)->seen_from_next(),
               presence});
    setup.send_early = [kept, trainer](message<proto::TakeStep> push) {
      send(*kept, trainer, std::move(push));
    };
    presence->arrive("the start", home.now());
    return call_async(home, trainer, message<proto::StartTraining>{}, no_time_limit)
        .then_result([kept, trainer, own_part, presence,
                      setup = std::move(setup)](const result<message<proto::StepTaken>>& started) mutable {
          presence->leave(kept->now());
          if (!started) {
            end_run(*kept, trainer, started.failure());
            throw started.failure().during("starting to train");
          }
          const proto::Assignment& part = started.value().body.assignments(0);
          setup.plan.set_slices(part.service().slices());
          if (const int trainers = part.service().trainers();
              part.trainer() == 0 && trainers > setup.plan.slices()) {
            kept->log(log_level::warning,
                      fmt::format("{} trainers share {}, so {} of them will be idle", trainers,
                                  counted(setup.plan.slices(), "slice"), trainers - setup.plan.slices()),
                      "trainer");
          }
          return training{std::make_shared<client>(kept, client::contacts{trainer, own_part, presence},
                                                   std::move(setup), started.value())};
        });
  });
}

training::~training() {
  if (!client_) {
    return;
  }
  const training_progress& reached = progress();
  const bool threw = std::uncaught_exceptions() > 0;
  end_run(
      *client_->home, client_->trainer,
      reached.steps == reached.total_steps && client_->state.is_admitted()
          ? result<void>{}
          : make_error(threw ? errc::exception : errc::cancelled,
                       "the trainer on rank {} has gone: its loop {} after {} of {} steps",
                       client_->home->rank(), threw ? "threw" : "ended", reached.steps, reached.total_steps),
      reached.steps < reached.total_steps && client_->state.given().plan.checkpoints());
}

training_step* training::next() {
  training_state& state = client_->state;
  const std::int64_t steps = progress().steps;
  detail::block_on([&] { return client::apply_step(client_); });
  while (true) {
    // The state is made outside `block_on`, on the user's thread. If that throws, the run is over.
    client_->now = state.is_asked_for_state() ? client::phase::failed : client_->now.load();
    const std::optional<message<proto::TakeStep>> request =
        state.is_asked_for_state() ? state.state_request() : state.entering_request();
    if (!request) {
      return client_->open_step(steps);
    }
    detail::block_on([&] { return client::send_and_take(client_, *request); });
  }
}

future<training_step*> training::next_async() {
  return future_from([&] {
    if (client_->state.given().plan.state_on_demand()) {
      refuse("a run with its own optimizer, or with state on demand, needs the blocking `next`");
    }
    const std::int64_t steps = progress().steps;
    future<void> applied = client::apply_step(client_);
    return applied.then_result([self = client_, steps](const result<void>& outcome) {
      outcome.value();
      return self->open_step(steps);
    });
  });
}

std::vector<double> training::evaluate(std::int64_t samples, std::int64_t batch,
                                       const metrics_function& metrics) {
  detail::check_may_block().value();
  result<std::vector<double>> sums = start_evaluation(samples, batch, metrics).get_result();
  const bool again = !sums && client_->alone;
  return again ? start_evaluation(samples, batch, metrics).get() : std::move(sums).value();
}

future<std::vector<double>> training::evaluate_async(std::int64_t samples, std::int64_t batch,
                                                     const metrics_function& metrics) {
  return future_from([&] { return start_evaluation(samples, batch, metrics); });
}

future<std::vector<double>> training::start_evaluation(std::int64_t samples, std::int64_t batch,
                                                       const metrics_function& metrics) {
  client_->check_idle();
  if (samples < 0 || batch < 1) {
    refuse("cannot evaluate {} samples in slices of {}", samples, batch);
  }
  const std::int64_t slices = samples == 0 ? 0 : ((samples - 1) / batch) + 1;
  const bool was_alone = client_->alone || client_->state.is_repeating();
  message<proto::Tally> tally = measure(
      samples, batch, was_alone ? share{slices, 1, 0} : share{slices, trainers(), trainer()}, metrics);
  if (was_alone) {
    const proto::Tallied tallied = sum_columns({{0, tally}}).value();
    std::vector<double> sums(tallied.sums().begin(), tallied.sums().end());
    if (interrupted()) {
      std::ranges::fill(sums, std::numeric_limits<double>::quiet_NaN());
    }
    return ready_future<std::vector<double>>(std::move(sums));
  }
  return client::ask(client_, std::move(tally), [](client& self, const message<proto::Tallied>& tallied) {
    self.alone = tallied.body.interrupted();
    if (self.alone) {
      fail(errc::lost_peer, "a member was lost during the evaluation; call it again");
    }
    return std::vector<double>(tallied.body.sums().begin(), tallied.body.sums().end());
  });
}

future<array> training::rows_async(const std::string& table, key_span keys) {
  return rows_async({{table, keys}}).then_result([](const result<std::vector<array>>& all) {
    return all.value().front();
  });
}

future<std::vector<array>> training::rows_async(const std::vector<row_request>& requests) {
  return future_from([&] {
    const catalog& layout = client_->state.given().layout;
    exchange request = pull_of_rows(layout, requests);
    std::vector<array_spec> specs = request.specs_of_rows(layout);
    return client::read(client_, std::move(request), std::move(specs));
  });
}

future<array> training::keys_async(const std::string& table) {
  return future_from([&] {
    return client::read(client_, pull_of_keys(client_->state.given().layout, table),
                        {{element_type::uint64, {0}}})
        .then_result([](const result<std::vector<array>>& all) { return all.value().front(); });
  });
}

bool training::interrupted() const {
  return client_->state.interrupted();
}

const std::vector<saved_checkpoint>& training::checkpoints() const {
  return client_->state.checkpoints();
}

const std::vector<std::string>& training::unmatched() const {
  return client_->state.unmatched();
}

const std::string& training::shared() const {
  return client_->state.shared();
}

std::vector<slice_plan> training::upcoming(std::int64_t step) const {
  return client_->state.slices_for(step);
}

std::span<const float> training::weights() const {
  return client_->state.weights().values<float>();
}

array_view training::weight(std::string_view parameter) const {
  return client_->state.given().layout.part(client_->state.weights(), parameter);
}

const training_progress& training::progress() const {
  return client_->state.progress();
}

int training::trainer() const {
  return client_->state.trainer();
}

int training::trainers() const {
  return client_->state.trainers();
}

}  // namespace troupe
