#pragma once

#include <troupe/kernels/device_set.hpp>
#include <troupe/kernels/operator_descriptor.hpp>
#include <troupe/messages/array.hpp>
#include <troupe/runtime/future.hpp>

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace troupe {

class device_session;

/// The caller's own memory, standing in for a variable during one `run`.
struct binding {
  std::string name;
  array_view memory;
};

/// A private set of named variables on one device, which may be on another node. `device_manager::open` makes
/// one. Copies share the variables, which are freed when the last copy goes or its node is lost.
///
/// Calls take effect in the order they are made. One that fails leaves the device usable. The `_async` forms
/// have copied what they need when they return. If one has failed and nobody has waited for its future, the
/// next `read` or `sync` fails with its error.
class device {
public:
  [[nodiscard]] const device_info& info() const noexcept { return info_; }

  // NOLINTBEGIN(modernize-use-nodiscard): these futures may be dropped, and waiting is a use.

  /// Makes a variable of zeros, replacing any of that name.
  void allocate(const std::string& name, const array_spec& spec) const {
    detail::block_on([&] { return allocate_async(name, spec); });
  }
  future<void> allocate_async(const std::string& name, const array_spec& spec) const;

  /// Copies `value` to a variable, replacing any of that name.
  void write(const std::string& name, const array_view& value) const {
    detail::block_on([&] { return write_async(name, value); });
  }
  future<void> write_async(const std::string& name, const array_view& value) const;

  /// A copy, which is the caller's to change.
  [[nodiscard]] array read(const std::string& name) const {
    return detail::block_on([&] { return read_async(name); });
  }
  void read(const std::string& name, const array_view& target) const;
  [[nodiscard]] future<array> read_async(const std::string& name) const;

  void release(const std::string& name) const {
    detail::block_on([&] { return release_async(name); });
  }
  future<void> release_async(const std::string& name) const;

  /// Runs operators in order, making their outputs as needed. If one fails, the rest are not run.
  ///
  /// The operators read and write `bindings` as if they were variables. A device on this node uses
  /// contiguous ones in its own memory in place; otherwise they are copied there and back. One that is
  /// written may not overlap another.
  void run(std::span<const operator_descriptor> operators, std::span<const binding> bindings = {}) const;
  future<void> run_async(std::span<const operator_descriptor> operators) const;

  /// `run`, for operators that do not lie in one list.
  void run_each(std::span<const operator_descriptor* const> operators,
                std::span<const binding> bindings = {}) const;

  /// Waits for all earlier calls, and returns the bytes that all clients together hold on the device.
  std::int64_t sync() const {
    return detail::block_on([&] { return sync_async(); });
  }
  [[nodiscard]] future<std::int64_t> sync_async() const;

  // NOLINTEND(modernize-use-nodiscard)

private:
  friend class device_session;
  device(device_info info, std::shared_ptr<const device_session> session)
      : info_{std::move(info)}, session_{std::move(session)} {}

  device_info info_;
  std::shared_ptr<const device_session> session_;
};

}  // namespace troupe
