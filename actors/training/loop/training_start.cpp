#include <troupe/actors/checkpoints/saving/folder.hpp>
#include <troupe/actors/devices/device_manager.hpp>
#include <troupe/actors/parameters/shard/shard_work.hpp>
#include <troupe/actors/training/loop/plan.hpp>
#include <troupe/actors/training/loop/training_client.hpp>
#include <troupe/messages/text/spelling.hpp>
#include <troupe/runtime/links/data_plane.hpp>

namespace troupe {
namespace {

/// A shared buffer costs a descriptor. Only a loop that fills many slices before it reports any needs more.
constexpr int max_shared_buffers = 64;

/// Enough for the terms on their way and those that are being filled, or for the blocks that a loop has
/// pulled.
constexpr std::size_t pooled_buffers = 16;

/// Memory that comes back for use when it is dropped. On the host, the shards there use it in place.
std::function<array(array_spec)> pooled(const std::shared_ptr<node>& home, array_copier::place gpu) {
  const auto allocate = [home, gpu](std::int64_t bytes) {
    const array_spec spec{element_type::uint8, {bytes}};
    return gpu ? array_copier{*home}.allocate(gpu, spec) : home->allocate(spec);
  };
  const auto is_spent = [home, gpu](const array& buffer) {
    return !gpu && data_plane::of(*home).segments().is_retired(buffer.bytes());
  };
  return [home, pool = std::make_shared<buffer_pool>(allocate, is_spent, pooled_buffers)](array_spec spec) {
    const node_lock lock{*home};
    return pool->take(std::move(spec));
  };
}

/// The caller's memory is about to go. A read of deferred values may be under way, and need the loop lock.
future<void> forget(node& home, const std::shared_ptr<first_weights>& first) {
  const auto work = [first] { first->forget(); };
  return first->is_deferred() ? home.offload(work, offload_start::at_once) : future_from(work);
}

/// A name that leaves the GPU open means the loop's, so that no gradient crosses between cards.
std::string own_shard_device(const std::string& name, array_copier::place loop, const device_manager& devices,
                             const catalog& layout) {
  const device_name wanted = device_name::parse(name);
  const auto best =
      detail::attempt([&] { return devices.local().place(wanted, shard_work::operator_types(layout)); });
  return loop && !wanted.id && best && best.value().name.type == "GPU" ? fmt::format("gpu:{}", *loop) : name;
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

}  // namespace

future<training> training::start_async(node& home, const std::vector<parameter>& parameters,
                                       const training_options& options) {
  return future_from([&] {
    const std::shared_ptr<node> kept = home.share();
    const device_manager devices{home};
    const proto::TrainingPlan plan = make_plan(parameters, options, devices.operators());
    const catalog layout{plan.catalog()};
    const array_copier carrier{home};
    const array_copier::place gpu = carrier.place_named(options.arrays_on);
    if (options.stream == 0) {
      refuse("the training option 'stream' cannot be 0; CUDA's default streams are 1 and 2");
    }
    const checkpoint_options checkpoints = settled(options.checkpoints, home.disk());
    const auto allocate = [kept, carrier, gpu, has_gaps = layout.has_gaps()](array_spec spec, bool shared) {
      if (shared && !gpu && spec.size() > 0) {
        return kept->allocate(std::move(spec));
      }
      array made = carrier.allocate(gpu, std::move(spec));
      if (has_gaps) {
        carrier.zero(made.writable());
      }
      return made;
    };
    training_state::setup setup{
        {.layout = layout, .carrier = carrier, .stream = options.stream, .gpu = gpu, .rank = home.rank()},
        plan,
        devices.operators()};
    setup.now = [kept] { return kept->now(); };
    setup.save_state = options.save_state;
    setup.load_state = options.load_state;
    setup.take_room_for_term = pooled(kept, gpu);
    const array_spec gradients{options.gradient_type,
                               {options.shard_weights ? 0 : layout.all_elements().size()}};
    setup.allocate_gradients = [allocate, gradients, made = 0]() mutable {
      return allocate(gradients, ++made <= max_shared_buffers);
    };

    std::vector<parameter> sources = parameters;
    const bool has_weights = !options.own_optimizer && !options.shard_weights;
    if (has_weights) {
      setup.weights =
          weight_spans::of_all(layout, [&](array_spec all) { return allocate(std::move(all), true); });
      for (int number = 0; number < layout.parameters(); ++number) {
        const array own = setup.weights.part(layout, number);
        carrier.copy(std::exchange(sources[number].initial, own), own.writable());
      }
    }
    const auto first = std::make_shared<first_weights>(layout, carrier, std::move(sources));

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
               checkpoints, settled(options, checkpoints, home.disk()), setup.weights, first,
               first->checksum(), own_part, client::run_list::of(home)->seen_from_next(), presence});
    setup.send_early = [kept, trainer](message<proto::TakeStep> push) {
      return call_async(*kept, trainer, std::move(push), no_time_limit).then_result([](const auto&) {});
    };
    presence->arrive("the start", home.now());
    return call_async(home, trainer, message<proto::StartTraining>{}, no_time_limit)
        .then_result([kept, first, has_weights](const result<message<proto::StepTaken>>& started) {
          return (has_weights ? ready_future() : forget(*kept, first)).then([started] {
            return started.value();
          });
        })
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
          client::contacts contacts{trainer, own_part, presence, pooled(kept, setup.gpu)};
          return training{
              std::make_shared<client>(kept, std::move(contacts), std::move(setup), started.value())};
        });
  });
}

}  // namespace troupe
