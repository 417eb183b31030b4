#include <troupe/actors/devices/device_manager.hpp>
#include <troupe/actors/training/plan.hpp>
#include <troupe/actors/training/trainer.hpp>
#include <troupe/actors/training/training_state.hpp>
#include <troupe/messages/fail.hpp>
#include <troupe/messages/failure.hpp>
#include <troupe/runtime/node_core.hpp>

#include <atomic>
#include <cstdio>

namespace troupe {
namespace {

using detail::future_access;

/// A shared buffer costs a descriptor. Only a loop that fills many slices before it reports any needs more.
constexpr int max_shared_buffers = 64;

}  // namespace

struct training::client {
  enum class phase : std::uint8_t { idle, waiting, failed };

  client(std::shared_ptr<node_core> home, trainer_actor started, training_state::setup given,
         const message<proto::TrainingStarted>& from)
      : core{std::move(home)},
        trainer{std::move(started)},
        state{std::move(given), from.body.step(), from.arrays} {}

  std::shared_ptr<node_core> core;
  trainer_actor trainer;
  training_state state;
  std::atomic<phase> now = phase::idle;

  void check_idle() const {
    if (now != phase::idle) {
      fail(errc::invalid_state, "{}",
           now == phase::failed ? "the run has failed" : "the run's last call has not finished");
    }
  }

  /// Calls the trainer, and gives what `use` makes of its answer.
  template <class Request, class Use>
  static auto ask(const std::shared_ptr<client>& self, message<Request> request, Use use) {
    self->now = phase::waiting;
    // The trainer's own calls have the time limit, and their errors say more.
    return future_access::transform(
        detail::typed_call(self->core->handle(), self->trainer, std::move(request),
                           detail::patience::unlimited),
        [self, use](auto outcome) {
          self->now = outcome ? phase::idle : phase::failed;
          if (!outcome) {
            throw outcome.failure().during(fmt::format("step {}", self->state.progress().steps));
          }
          return use(self->state, outcome.value());
        });
  }
};

future<training> training::start_async(node& home, const std::vector<parameter>& parameters,
                                       const training_options& options) {
  const auto core = node_core::of(home).shared_from_this();
  const device_manager devices{home};
  const proto::TrainingPlan plan = make_plan(parameters, options, devices.operators());
  const catalog layout{plan.catalog()};
  const array_spec spec{element_type::float32, {layout.all_elements().size()}};
  const porter carrier{home};
  const porter::place gpu = carrier.place_named(options.arrays_on);
  if (options.stream == 0) {
    refuse("the training option 'stream' cannot be 0; CUDA's default streams are 1 and 2");
  }
  training_state::setup setup{
      .plan = plan,
      .layout = layout,
      .operators = devices.operators(),
      .carrier = carrier,
      .stream = options.stream,
      .weights = gpu ? carrier.allocate(gpu, spec) : node_access(home)->allocate_shared(spec),
      .rank = home.rank(),
      .save_state = options.save_state,
      .load_state = options.load_state};
  for (const parameter& given : parameters) {
    carrier.copy(given.initial, layout.part(setup.weights, given.name).writable());
  }
  setup.allocate_gradients = [core, carrier, gpu, spec, made = 0]() mutable {
    return !gpu && ++made <= max_shared_buffers ? node_access(core->handle())->allocate_shared(spec)
                                                : carrier.allocate(gpu, spec);
  };

  const trainer_actor trainer =
      spawn_trainer(home, {plan, options.device, options.checkpoints, setup.weights});
  return future_access::transform(
      detail::typed_call(home, trainer, message<proto::StartTraining>{}, detail::patience::unlimited),
      [core, trainer,
       setup = std::move(setup)](const result<message<proto::TrainingStarted>>& started) mutable {
        if (!started) {
          throw started.failure().during("starting to train");
        }
        setup.trainer = started.value().body.trainer();
        setup.trainers = started.value().body.trainers();
        setup.plan.set_slices(started.value().body.slices());
        if (setup.trainer == 0 && setup.trainers > setup.plan.slices()) {
          fmt::print(stderr, "troupe: warning: {} trainers share {} slices, so {} of them will be idle\n",
                     setup.trainers, setup.plan.slices(), setup.trainers - setup.plan.slices());
        }
        return training{std::make_shared<client>(core, trainer, std::move(setup), started.value())};
      });
}

training::~training() {
  if (!client_) {
    return;
  }
  const node_access core{client_->core->handle()};
  const training_progress& reached = progress();
  message<proto::EndTraining> end;
  if (reached.steps < reached.total_steps) {
    *end.body.mutable_cause() =
        to_proto(make_error(std::uncaught_exceptions() > 0 ? errc::exception : errc::cancelled,
                            "its loop ended after {} of {} steps", reached.steps, reached.total_steps));
  }
  send(core->handle(), client_->trainer, std::move(end));
}

future<training_step*> training::next_async() {
  client_->check_idle();
  if (!client_->state.has_open_step()) {
    client_->state.begin();
    return client_->core->ready<training_step*>(client_->state.open_step());
  }
  return client::ask(client_, client_->state.finish_step(),
                     [](training_state& state, const message<proto::StepTaken>& taken) {
                       state.applied(taken.body);
                       return state.open_step();
                     });
}

future<std::vector<double>> training::evaluate_async(std::int64_t samples, std::int64_t batch,
                                                     const metrics_function& metrics) {
  client_->check_idle();
  if (samples < 0 || batch < 1) {
    refuse("cannot evaluate {} samples in slices of {}", samples, batch);
  }
  const share mine{samples == 0 ? 0 : ((samples - 1) / batch) + 1, trainers(), trainer()};
  std::vector<double> table;
  std::int64_t width = 0;
  for (std::int64_t index = mine.first; index < mine.first + mine.count; ++index) {
    const std::vector<double> row = metrics(index * batch, std::min(batch, samples - (index * batch)));
    if (index > mine.first && std::ssize(row) != width) {
      refuse("one slice gave {} metrics, and another {}", width, row.size());
    }
    width = std::ssize(row);
    table.insert(table.end(), row.begin(), row.end());
  }
  message<proto::Tally> tally{{}, {array{std::move(table)}.reshaped({mine.count, width})}};
  tally.body.set_samples(samples);
  tally.body.set_batch(batch);
  return client::ask(client_, std::move(tally), [](training_state&, const message<proto::Tallied>& tallied) {
    return std::vector<double>(tallied.body.sums().begin(), tallied.body.sums().end());
  });
}

future<array> training::rows_async(const std::string& table, std::span<const std::uint64_t> keys) {
  client_->check_idle();
  message<proto::ReadRows> request{{}, {array::copy_of(keys)}};
  request.body.set_table(client_->state.given().layout.table_named(table));
  return client::ask(client_, std::move(request),
                     [](training_state&, const message<proto::RowsRead>& read) { return read.arrays.at(0); });
}

const std::vector<saved_checkpoint>& training::checkpoints() const {
  return client_->state.checkpoints();
}

std::vector<slice_plan> training::upcoming(std::int64_t step) const {
  return client_->state.slices_for(step);
}

std::span<const float> training::weights() const {
  return client_->state.given().weights.values<float>();
}

array_view training::weight(std::string_view parameter) const {
  return client_->state.given().layout.part(client_->state.given().weights, parameter);
}

const training_progress& training::progress() const {
  return client_->state.progress();
}

int training::trainer() const {
  return client_->state.given().trainer;
}

int training::trainers() const {
  return client_->state.given().trainers;
}

}  // namespace troupe
