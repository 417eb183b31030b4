#include <troupe/actors/devices/device_actor.hpp>
#include <troupe/actors/devices/device_manager.hpp>
#include <troupe/actors/devices/porter.hpp>
#include <troupe/messages/failure.hpp>
#include <troupe/runtime/directory.hpp>
#include <troupe/runtime/messaging/addresses.hpp>
#include <troupe/runtime/watch/node_status.hpp>

#include <algorithm>

namespace troupe {
namespace {

using device_list = message<proto::DeviceList>;

/// May be asked any number of times. The list changes only when a device fails.
using manager_actor = actor<takes<proto::ListDevices, proto::DeviceList>>;

constexpr const char* directory_name = "troupe/devices";

/// The processors that this process may use, divided among the job's processes on its host.
int share_of_processors(node_core& core) {
  const auto neighbours = std::ranges::count(core.members(), core.self().host(),
                                             [](const auto& entry) { return entry.second.host(); });
  return std::max(1, core.home()->process().processors / std::max(1, static_cast<int>(neighbours)));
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
  proto::DeviceList::Absence& absence = *list.add_absent();
  absence.set_type(type);
  absence.set_reason(found.failure().what());
  return {};
}

/// Starts an actor for each device that the factories find.
proto::DeviceList start_devices(node& home, const device_options& options) {
  node_core& core = node_core::of(home);
  const device_resources resources{share_of_processors(core), core.home()->process().simulated};
  proto::DeviceList list;
  list.set_rank_on_host(home.local_rank());
  porter::cards& cards = core.service<porter::cards>() = {};
  for (const std::string& type : options.devices.types()) {
    int id = 0;
    for (auto& backend : look_for(type, options.devices.factory(type), resources, list)) {
      if (const auto* queue = dynamic_cast<const gpu::backend*>(backend.get())) {
        cards.push_back(std::make_shared<porter::card>(queue->card()));
      }
      proto::DeviceList::Device& entry = *list.add_devices();
      entry.set_name(to_string(device_name{"troupe", 0, home.rank(), type, id++}));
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
    }
  }
  return list;
}

void add_devices(device_set& set, const proto::DeviceList& list) {
  for (const proto::DeviceList::Device& entry : list.devices()) {
    set.add({device_name::parse(entry.name()),
             entry.priority(),
             entry.memory_bytes(),
             entry.description(),
             {entry.kernels().begin(), entry.kernels().end()}});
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

  /// Also tells its starter which devices it found.
  manager_state(actor_context& self, const device_options& options, device_set& found)
      : list_{start_devices(self, options)},
        source_{add_status_source(self, [this](proto::NodeStatus& status) {
          for (const proto::DeviceList::Device& entry : list_.devices()) {
            const device_name whole = device_name::parse(entry.name());
            status.add_devices(fmt::format("{}:{}{}", whole.type.value(), whole.id.value(),
                                           entry.has_failure() ? " (failed)" : ""));
          }
        })} {
    add_devices(found, list_);
    for (proto::DeviceList::Device& entry : *list_.mutable_devices()) {
      await_end_async(self, handle_at<device_actor>(self, from_proto(entry.actor()), "device"))
          .then(self, [] {}, [&entry](const error& cause) { *entry.mutable_failure() = to_proto(cause); });
    }
  }

  interface::behavior_type make_behavior() {
    return {[this](const message<proto::ListDevices>&) { return device_list{list_}; }};
  }

private:
  proto::DeviceList list_;
  std::shared_ptr<void> source_;
};

}  // namespace

struct device_manager::shared {
  operator_registry operators;
  device_set local;
  manager_actor manager;
  int rank_on_host;
};

device_manager::device_manager(node& home) : core_{node_core::of(home).shared_from_this()} {
  const node_access core{home};
  const auto& running = core->service<std::shared_ptr<const shared>>();
  shared_ = running ? running : start(home, {});
}

device_manager::device_manager(node& home, device_options options)
    : core_{node_core::of(home).shared_from_this()}, shared_{start(home, std::move(options))} {}

std::shared_ptr<const device_manager::shared> device_manager::start(node& home, device_options options) {
  const node_access core{home};
  auto& running = core->service<std::shared_ptr<const shared>>();
  if (running) {
    fail(errc::invalid_state,
         "this node has a device manager already; give it its options before anything uses a device");
  }
  device_set local;
  manager_actor manager = spawn<manager_state>(home, options, local);
  std::ignore = give_name_async(home, manager, directory_name, name_scope::node);
  return running = std::make_shared<const shared>(std::move(options.operators), std::move(local),
                                                  std::move(manager), home.local_rank());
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
  return detail::future_access::transform(
      call_everywhere_async<manager_actor>(core_->handle(), directory_name, message<proto::ListDevices>{}),
      [](const result<std::vector<device_list>>& lists) {
        device_set all;
        for (const device_list& list : lists.value()) {
          add_devices(all, list.body);
        }
        return all;
      });
}

future<device> device_manager::open_async(std::string_view name,
                                          const std::vector<std::string>& operator_types) const {
  node& home = core_->handle();
  const device_name wanted = device_name::parse(name);
  const int rank = wanted.task.value_or(home.rank());
  if (const result<std::uint64_t> host = node_access(home)->node_of_rank(rank); !host) {
    return core_->ready<device>(host.failure().during(fmt::format("no device fits '{}'", name)));
  }
  const manager_actor manager =
      rank == home.rank() ? shared_->manager : find<manager_actor>(home, directory_name, rank);
  return detail::future_access::transform(
      call_async(home, manager, message<proto::ListDevices>{}),
      [&home, wanted, operator_types](const result<device_list>& list) {
        device_set present;
        add_devices(present, list.value().body);
        const device_info best =
            choose_among(present, list.value().body.rank_on_host(), wanted, operator_types);
        const auto& entries = list.value().body.devices();
        const auto entry = std::ranges::find_if(
            entries, [&](const auto& other) { return other.name() == to_string(best.name); });
        if (entry->has_failure()) {
          throw from_proto(entry->failure()).during(entry->name());
        }
        return device_session::open(home, handle_at<device_actor>(home, from_proto(entry->actor()), "device"),
                                    best);
      });
}

}  // namespace troupe
