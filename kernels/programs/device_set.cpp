#include <troupe/kernels/device_set.hpp>
#include <troupe/messages/text/fail.hpp>

#include <algorithm>
#include <iterator>
#include <tuple>
#include <utility>

namespace troupe {

void device_set::add(device_info device) {
  if (!device.name.is_full()) {
    refuse("'{}' is not a full device name: it needs a job, replica, task, type and id",
           to_string(device.name));
  }
  if (std::ranges::count(devices_, device.name, &device_info::name) > 0) {
    refuse("duplicate device {}", to_string(device.name));
  }
  const auto better = [](const device_info& left, const device_info& right) {
    return std::tie(right.priority, left.name.type, left.name) <
           std::tie(left.priority, right.name.type, right.name);
  };
  const auto position = std::ranges::upper_bound(devices_, device, better);
  devices_.insert(position, std::move(device));
}

std::vector<std::string> device_set::types() const {
  std::vector<std::string> found;
  for (const device_info& device : devices_) {
    if (std::string type = device.name.type.value_or(""); std::ranges::count(found, type) == 0) {
      found.push_back(std::move(type));
    }
  }
  return found;
}

std::vector<device_info> device_set::matching(const device_name& name) const {
  std::vector<device_info> found;
  std::ranges::copy_if(devices_, std::back_inserter(found),
                       [&](const device_info& device) { return name.matches(device.name); });
  return found;
}

const device_info& device_set::place(const device_name& name,
                                     const std::vector<std::string>& operator_types) const {
  std::vector<std::string> present;
  for (const device_info& device : devices_) {
    present.push_back(to_string(device.name));
    if (name.matches(device.name)) {
      const auto lacking = std::ranges::find_if(operator_types, [&](const std::string& type) {
        return std::ranges::count(device.kernels, type) == 0;
      });
      if (lacking == operator_types.end()) {
        return device;
      }
      present.back() += fmt::format(" (no kernel for {})", *lacking);
    }
  }
  std::string reasons;
  for (const auto& [what, reason] : absent_) {
    const device_name missing = device_name::parse("/device:" + what);
    if (missing.type == name.type && (!missing.id || !name.id || missing.id == name.id)) {
      reasons += ": " + reason;
    }
  }
  fail(errc::not_found, "no device fits '{}'{}; present: {}", to_string(name), reasons,
       present.empty() ? "none" : fmt::to_string(fmt::join(present, ", ")));
}

}  // namespace troupe
