#pragma once

#include <troupe/actors/devices/device.hpp>
#include <troupe/kernels/device_registry.hpp>
#include <troupe/kernels/operator_registry.hpp>
#include <troupe/runtime/node.hpp>

#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace troupe {

struct device_options {
  operator_registry operators = operator_registry::built_in();
  device_registry devices = device_registry::built_in();
};

/// The way to a node's devices, and through the other nodes' managers to theirs. Each node has at most one
/// manager, which lives as long as the node; this class is a handle to it.
class device_manager {
public:
  /// The node's manager. If there is none yet, starts one with the built-in operators and devices.
  explicit device_manager(node& home);

  /// Starts the node's manager. Throws if it has one.
  device_manager(node& home, device_options options);

  [[nodiscard]] const operator_registry& operators() const;

  /// This node's devices, named /job:troupe/replica:0/task:RANK/device:TYPE:ID.
  [[nodiscard]] const device_set& local() const;

  /// The devices of every member. It waits until each has started its manager.
  [[nodiscard]] device_set all() const {
    return detail::block_on([&] { return all_async(); });
  }
  [[nodiscard]] future<device_set> all_async() const;

  /// The best device that `name` matches and that has a kernel for each of `operator_types`. A name without a
  /// task means this node. Among GPUs, the node's rank on its host decides. Fails, listing the devices that
  /// are present, if none fits.
  [[nodiscard]] device open(std::string_view name = {},
                            const std::vector<std::string>& operator_types = {}) const {
    return detail::block_on([&] { return open_async(name, operator_types); });
  }
  [[nodiscard]] future<device> open_async(std::string_view name = {},
                                          const std::vector<std::string>& operator_types = {}) const;

private:
  friend class array_copier;

  /// The device of this node that `open` would take.
  [[nodiscard]] device_info choose(std::string_view name,
                                   const std::vector<std::string>& operator_types) const;

  struct shared;
  static std::shared_ptr<const shared> start(node& home, device_options options);

  std::shared_ptr<node> home_;
  std::shared_ptr<const shared> shared_;
};

}  // namespace troupe
