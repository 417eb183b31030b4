#pragma once

#include <troupe/messages/device_name.hpp>

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace troupe {

struct device_info {
  device_name name;
  int priority = 50;
  std::int64_t memory_bytes = 0;
  std::string description;
  std::vector<std::string> kernels;  ///< The types of the operators that it can run.
};

/// Devices, best first: by priority, then by type, then by the rest of the name.
class device_set {
public:
  /// Throws if the name is partial or is in the set already.
  void add(device_info device);

  [[nodiscard]] const std::vector<device_info>& devices() const noexcept { return devices_; }

  /// Why there is no device of a type, such as "GPU", or why one is left out, such as "GPU:1".
  void explain_absence(const std::string& type, const std::string& reason) { absent_.emplace(type, reason); }
  [[nodiscard]] const std::map<std::string, std::string>& absent() const noexcept { return absent_; }

  /// Each type once, best first.
  [[nodiscard]] std::vector<std::string> types() const;

  /// The devices that `name` matches, best first.
  [[nodiscard]] std::vector<device_info> matching(const device_name& name) const;

  /// The best device that `name` matches and that has a kernel for each of `operator_types`. Throws, listing
  /// the devices that there are, if none does.
  [[nodiscard]] const device_info& place(const device_name& name,
                                         const std::vector<std::string>& operator_types = {}) const;

private:
  std::vector<device_info> devices_;
  std::map<std::string, std::string> absent_;
};

}  // namespace troupe
