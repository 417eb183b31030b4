#include <troupe/actors/devices/actor/device_actor.hpp>
#include <troupe/actors/devices/client/array_copier.hpp>
#include <troupe/actors/devices/device_manager.hpp>
#include <troupe/kernels/gpu/known_answers.hpp>
#include <troupe/messages/schemas/failure.hpp>
#include <troupe/messages/text/fail.hpp>
#include <troupe/runtime/directory.hpp>
#include <troupe/runtime/loop/environment.hpp>
#include <troupe/runtime/membership/member.hpp>
#include <troupe/runtime/node/job_view.hpp>
#include <troupe/runtime/watch/node_status.hpp>

#include <algorithm>
#include <ranges>

namespace troupe {
namespace {

using device_list = message<proto::DeviceList>;
using chosen_device = message<proto::DeviceList::Device>;

/// Both may be asked any number of times.
using manager_actor = actor<
    // The list changes only when a device fails.
    takes<proto::ListDevices, proto::DeviceList>,
    // Refused if no device fits, or if the best has failed. A GPU is checked when it is first chosen.
    takes<proto::ChooseDevice, proto::DeviceList::Device>>;

constexpr const char* directory_name = "troupe/devices";

int share_of_processors(const node& home) {
  const job_view& job = job_view::of(home);
  const std::map<int, proto::Member> members = job.members();
  return share_of(environment_of(home).process().processors, job.self(), std::views::values(members));
}

void add_absence(proto::DeviceList& list, const std::string& what, const error& cause) {
  proto::DeviceList::Absence& absence = *list.add_absent();
  absence.set_type(what);
  absence.set_reason(cause.what());
}

std::vector<std::unique_ptr<device_backend>> look_for(const std::string& type, const device_factory& factory,
                                                      const device_resources& resources,
                                                      proto::DeviceList& list) {
  auto found = detail::attempt([&] { return factory(resources); });
  if (found) {
    return std::move(found).value();
  }
  if (found.failure().code() != errc::not_found) {
    throw found.failure().during("looking for devices of type " + type);
  }
  add_absence(list, type, found.failure());
  return {};
}

device_info info_of(const proto::DeviceList::Device& entry) {
  return {device_name::parse(entry.name()),
          entry.priority(),
          entry.memory_bytes(),
          entry.description(),
          {entry.kernels().begin(), entry.kernels().end()}};
}

device open_entry(const proto::DeviceList::Device& entry, node& home) {
  return device_session::open(home, handle_at<device_actor>(home, entry.actor()), info_of(entry));
}

proto::DeviceList::Device start_device(node& home, const device_options& options, const std::string& type,
                                       int id, std::unique_ptr<device_backend> backend) {
  proto::DeviceList::Device entry;
  entry.set_name(to_string(device_name{"troupe", 0, home.rank(), type, id}));
  entry.set_priority(options.devices.priority(type));
  entry.set_memory_bytes(backend->memory_bytes());
  entry.set_description(backend->description());
  for (const operator_schema& schema : options.operators.schemas()) {
    if (options.operators.at(schema.type()).kernels.contains(type)) {
      entry.add_kernels(schema.type());
    }
  }
  *entry.mutable_actor() =
      address_of(home, spawn_device(home, {type, std::move(backend), options.operators}));
  return entry;
}

/// Starts an actor for each device that the factories find. A GPU that is too old gets none, and keeps its
/// number, so that the others have CUDA's.
proto::DeviceList start_devices(node& home, const device_options& options, array_copier::cards& cards) {
  const device_resources resources{share_of_processors(home), environment_of(home).process().simulated};
  proto::DeviceList list;
  for (const std::string& type : options.devices.types()) {
    std::vector backends = look_for(type, options.devices.factory(type), resources, list);
    for (int id = 0; id < std::ssize(backends); ++id) {
      const auto* queue = dynamic_cast<const gpu::backend*>(backends[id].get());
      const auto card = queue != nullptr
                            ? cards.emplace_back(std::make_shared<array_copier::card>(queue->card()))
                            : nullptr;
      if (const result<void> fit = card ? gpu::check_age(*queue->card()) : result<void>{}; !fit) {
        add_absence(list, fmt::format("{}:{}", type, id), fit.failure());
        continue;
      }
      const auto& entry = *list.add_devices() =
          start_device(home, options, type, id, std::move(backends[id]));
      if (card) {
        card->open = std::bind_front(open_entry, entry);
      }
    }
  }
  return list;
}

void add_devices(device_set& set, const proto::DeviceList& list) {
  for (const proto::DeviceList::Device& entry : list.devices()) {
    set.add(info_of(entry));
  }
  for (const proto::DeviceList::Absence& absence : list.absent()) {
    set.explain_absence(absence.type(), absence.reason());
  }
}

/// As `device_set::place`, except that the processes of a host take turns with its GPUs.
device_info choose_among(const device_set& present, int rank_on_host, device_name wanted,
                         const std::vector<std::string>& operator_types) {
  const device_info& best = present.place(wanted, operator_types);
  if (best.name.type != "GPU") {
    return best;
  }
  wanted.type = "GPU";
  const std::vector<device_info> gpus = present.matching(wanted);
  return gpus[rank_on_host % gpus.size()];
}

class manager_state {
public:
  using interface = manager_actor;
  static constexpr const char* name = "device manager";

  /// Also tells its starter which devices and cards it has found.
  manager_state(actor_context& self, const device_options& options, device_set& found,
                array_copier::cards& found_cards)
      : self_{self},
        list_{start_devices(self, options, cards_)},
        source_{add_status_source(self, [this](proto::NodeStatus& status) {
          for (const proto::DeviceList::Device& entry : list_.devices()) {
            const device_name whole = device_name::parse(entry.name());
            status.add_devices(fmt::format("{}:{}{}", whole.type.value(), whole.id.value(),
                                           entry.has_failure() ? " (failed)" : ""));
          }
        })} {
    add_devices(present_, list_);
    found = present_;
    found_cards = cards_;
    for (proto::DeviceList::Device& entry : *list_.mutable_devices()) {
      await_end_async(self, handle_at<device_actor>(self, entry.actor()))
          .then(self, [] {}, [&entry](const error& cause) { *entry.mutable_failure() = to_proto(cause); });
    }
  }

  interface::behavior_type make_behavior() {
    return {[this](const message<proto::ListDevices>&) { return device_list{list_}; },
            [this](const message<proto::ChooseDevice>& request) -> answer<proto::DeviceList::Device> {
              result<chosen_device> chosen = detail::attempt([&] { return choose(request.body); });
              if (!chosen) {
                return reject(chosen.failure());
              }
              return std::move(chosen).value();
            }};
  }

private:
  [[nodiscard]] chosen_device choose(const proto::ChooseDevice& request) const {
    const device_name best =
        choose_among(present_, self_.node().local_rank(), device_name::parse(request.name()),
                     {request.operator_types().begin(), request.operator_types().end()})
            .name;
    const auto entry = std::ranges::find_if(
        list_.devices(), [&](const auto& other) { return other.name() == to_string(best); });
    if (entry->has_failure()) {
      throw from_proto(entry->failure()).during(entry->name());
    }
    if (best.type == "GPU" && best.id.value() < std::ssize(cards_)) {
      explain_failure([&] { return entry->name(); }, [&] { std::ignore = cards_[*best.id]->take(); });
    }
    return {*entry};
  }

  actor_context& self_;
  array_copier::cards cards_;
  proto::DeviceList list_;
  device_set present_;
  std::shared_ptr<void> source_;
};

}  // namespace

struct device_manager::shared {
  operator_registry operators;
  device_set local;
  manager_actor manager;
  int rank_on_host;
  array_copier::cards cards;

  /// Null until the node has a manager.
  static std::shared_ptr<const shared>& of(node& home) {
    static const node_local<std::shared_ptr<const shared>> running;
    return running.on(home);
  }
};

const array_copier::cards& array_copier::cards_of(const device_manager& devices) {
  return devices.shared_->cards;
}

device_manager::device_manager(node& home) : home_{home.share()} {
  const node_lock lock{home};
  shared_ = shared::of(home) ? shared::of(home) : start(home, {});
}

device_manager::device_manager(node& home, device_options options)
    : home_{home.share()}, shared_{start(home, std::move(options))} {}

std::shared_ptr<const device_manager::shared> device_manager::start(node& home, device_options options) {
  const node_lock lock{home};
  auto& running = shared::of(home);
  if (running) {
    fail(errc::invalid_state,
         "this node has a device manager already; give it its options before anything uses a device");
  }
  device_set local;
  array_copier::cards cards;
  manager_actor manager = spawn<manager_state>(home, options, local, cards);
  std::ignore = give_name_async(home, manager, directory_name, name_scope::node);
  return running = std::make_shared<const shared>(std::move(options.operators), std::move(local),
                                                  std::move(manager), home.local_rank(), std::move(cards));
}

const operator_registry& device_manager::operators() const {
  return shared_->operators;
}

const device_set& device_manager::local() const {
  return shared_->local;
}

device_info device_manager::choose(std::string_view name,
                                   const std::vector<std::string>& operator_types) const {
  return choose_among(shared_->local, shared_->rank_on_host, device_name::parse(name), operator_types);
}

future<device_set> device_manager::all_async() const {
  return call_everywhere_async<manager_actor>(*home_, directory_name, message<proto::ListDevices>{})
      .waiting_for("every rank to make a device_manager")
      .then([](const std::vector<device_list>& lists) {
        device_set all;
        for (const device_list& list : lists) {
          add_devices(all, list.body);
        }
        return all;
      });
}

future<device> device_manager::open_async(std::string_view name,
                                          const std::vector<std::string>& operator_types) const {
  return future_from([&] {
    node& home = *home_;
    const node_lock lock{home};
    const device_name wanted = device_name::parse(name);
    const int rank = wanted.task.value_or(home.rank());
    if (const result<std::uint64_t> host = job_view::of(home).node_of_rank(rank); !host) {
      return ready_future<device>(host.failure().during(fmt::format("no device fits '{}'", name)));
    }
    const manager_actor manager =
        rank == home.rank() ? shared_->manager : find<manager_actor>(home, directory_name, rank);
    message<proto::ChooseDevice> request;
    request.body.set_name(std::string{name});
    request.body.mutable_operator_types()->Add(operator_types.begin(), operator_types.end());
    future<chosen_device> chosen = call_async(home, manager, std::move(request));
    if (rank != home.rank()) {
      chosen = std::move(chosen).waiting_for(fmt::format("rank {} to make a device_manager", rank));
    }
    return chosen.then([&home](const chosen_device& entry) { return open_entry(entry.body, home); });
  });
}

}  // namespace troupe
