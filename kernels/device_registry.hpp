#pragma once

#include <troupe/kernels/device_backend.hpp>

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace troupe {

/// What a node can spare for its devices.
struct device_resources {
  int threads = 1;         ///< This process's share of the host's processors.
  bool simulated = false;  ///< The node is in a simulation, where real hardware would not replay.
};

/// Makes every device of one type that this machine has, which may be none. Their ids count from 0. To say
/// why there are none it throws `errc::not_found`.
using device_factory = std::function<std::vector<std::unique_ptr<device_backend>>(const device_resources&)>;

/// The types of device that a node knows. A value, like `operator_registry`.
class device_registry {
public:
  /// Holds the types "CPU" and "GPU".
  [[nodiscard]] static device_registry built_in();

  /// Placement prefers a higher priority. The default is 60 for "CPU", 210 for "GPU" and 50 for the rest.
  /// Adding a type again replaces it at a higher priority, does nothing at a lower one, and throws at the
  /// same.
  void add(const std::string& type, device_factory factory, std::optional<int> priority = std::nullopt);

  [[nodiscard]] int priority(std::string_view type) const { return find(type).priority; }
  [[nodiscard]] const device_factory& factory(std::string_view type) const { return find(type).factory; }

  /// In alphabetical order.
  [[nodiscard]] std::vector<std::string> types() const;

private:
  struct entry {
    device_factory factory;
    int priority;
  };

  [[nodiscard]] const entry& find(std::string_view type) const;

  std::map<std::string, entry, std::less<>> entries_;
};

}  // namespace troupe
