#include <troupe/kernels/cpu/cpu_backend.hpp>
#include <troupe/kernels/device_registry.hpp>
#include <troupe/kernels/gpu/backend.hpp>
#include <troupe/messages/device_name.hpp>
#include <troupe/messages/text/fail.hpp>
#include <troupe/messages/text/spelling.hpp>

#include <utility>

namespace troupe {
namespace {

int default_priority(std::string_view type) {
  if (type == "GPU") {
    return 210;
  }
  return type == "CPU" ? 60 : 50;
}

}  // namespace

device_registry device_registry::built_in() {
  device_registry registry;
  registry.add("CPU", [](const device_resources& resources) {
    std::vector<std::unique_ptr<device_backend>> devices;
    devices.push_back(make_cpu_backend(resources.threads));
    return devices;
  });
  registry.add("GPU", [](const device_resources& resources) {
    if (resources.simulated) {
      fail(errc::not_found, "a simulation has only fake ones");
    }
    std::vector<std::unique_ptr<device_backend>> devices;
    for (std::shared_ptr<gpu::driver>& card : gpu::find_gpus()) {
      devices.push_back(std::make_unique<gpu::backend>(std::move(card)));
    }
    return devices;
  });
  return registry;
}

void device_registry::add(const std::string& type, device_factory factory, std::optional<int> priority) {
  if (device_name::parse("/device:" + type).type != type) {
    refuse("'{}' is not a device type", type);
  }
  if (!factory) {
    refuse("device type {} has no factory", type);
  }
  entry added{std::move(factory), priority.value_or(default_priority(type))};
  const auto known = entries_.find(type);
  if (known == entries_.end() || known->second.priority < added.priority) {
    entries_.insert_or_assign(type, std::move(added));
  } else if (known->second.priority == added.priority) {
    refuse("device type {} is registered already, with the same priority, {}", type, added.priority);
  }
}

std::vector<std::string> device_registry::types() const {
  std::vector<std::string> names;
  names.reserve(entries_.size());
  for (const auto& known : entries_) {
    names.push_back(known.first);
  }
  return names;
}

const device_registry::entry& device_registry::find(std::string_view type) const {
  const auto found = entries_.find(type);
  if (found == entries_.end()) {
    fail(errc::not_found, "unknown device type '{}'{}", type, suggest(type, types()));
  }
  return found->second;
}

}  // namespace troupe
