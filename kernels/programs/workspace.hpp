#pragma once

#include <troupe/kernels/device_backend.hpp>
#include <troupe/kernels/operator_registry.hpp>
#include <troupe/messages/array.hpp>

#include <absl/container/node_hash_map.h>

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace troupe {

namespace gpu {
class backend;
}

/// What the workspaces of one device share.
struct device_context {
  std::string type;
  std::unique_ptr<device_backend> backend;
  operator_registry operators;
  std::shared_ptr<std::atomic<std::int64_t>> bytes_in_use = std::make_shared<std::atomic<std::int64_t>>();
};

/// One client's named variables on a device, and the running of operators on them.
///
/// On a GPU these functions only queue their work. What they leave in host memory is whole, and bound memory
/// is free again, when the function that `finish` gives has returned.
class workspace {
public:
  /// An operator that runs several times, on other variables each time.
  class series {
  public:
    explicit series(operator_descriptor first) : descriptor_{std::move(first)} {}

    series(const series&) = delete;
    series& operator=(const series&) = delete;

    [[nodiscard]] const operator_descriptor& descriptor() const noexcept { return descriptor_; }
    [[nodiscard]] int variables() const { return descriptor_.inputs_size() + descriptor_.outputs_size(); }

  private:
    friend class workspace;

    operator_descriptor descriptor_;
    // These are set at its second use.
    std::optional<operation> op_;
    series_kernel kernel_;  // Null if the operator has no series kernel.
    element_type type_{};
    std::size_t inputs_ = 0;
    std::vector<const array_view*> found_;
  };

  explicit workspace(device_context& device);

  /// Makes a variable of zeros, replacing any of that name.
  void allocate(const std::string& name, const array_spec& spec);

  /// Makes a variable with a copy of `value`, replacing any of that name.
  void write(const std::string& name, const array& value);

  /// A copy in host memory.
  [[nodiscard]] array read(const std::string& name);

  /// `write`, for an array that its caller gives up. The CPU keeps that memory, and makes no copy.
  void adopt(const std::string& name, const array& value);

  /// `read`, for a caller who drops the array soon. The CPU gives the variable's own memory, and moves the
  /// variable to a copy only if it is to be written while the array still lives.
  [[nodiscard]] array share(const std::string& name);

  void release(const std::string& name);

  /// Until `unbind`, operators use `memory` itself under `name`. A device that cannot work on host memory
  /// takes a copy when an operator first needs it, and `unbind` copies it back if it was written.
  void bind(const std::string& name, const array& memory);

  /// Until `unbind`, `name` is a list of `count` elements of a variable.
  void bind_part(const std::string& name, const std::string& whole, std::int64_t first, std::int64_t count);

  /// Ends a run, and all bindings.
  void unbind();

  /// Infers the outputs, makes those that do not exist with that spec, and runs the kernel.
  void run(operator_descriptor descriptor);

  /// The same for a later use of an operator, with `names` in place of its inputs and then its outputs. Where
  /// the operator has a series kernel, little is left to do but to find the variables.
  void run(series& uses, std::span<const std::string_view> names);

  /// For a GPU. The function may run on any thread, and throws if any of the work has failed.
  [[nodiscard]] std::function<void()> finish();

private:
  /// Memory of the device, counted in `bytes_in_use` while it lives.
  using block = std::shared_ptr<const void>;

  struct variable {
    array_view view;
    block memory;                                      // Null if the view is of bound memory.
    std::optional<std::weak_ptr<const void>> readers;  // Of the arrays that `share` has given.
  };

  struct binding {
    variable value;
    std::optional<array> host;  // If the device works on a copy. Until that is made, `value` is empty.
    bool written = false;
  };

  struct pending_download {
    variable source;
    array target;
  };

  /// With the bytes of `contents`, unless that is null.
  variable make_variable(array_spec spec, const array* contents = nullptr);
  variable counted(array_view view, std::shared_ptr<const void> memory);
  /// Call before a variable is written.
  void unshare(variable& target);
  variable duplicate(const variable& source);
  void download(const variable& source, const array& target);
  void add_binding(const std::string& name, binding bound);
  void before_dropping_memory() const;
  const array_spec& spec_of(const std::string& name);
  const variable& at(const std::string& name);
  void execute(const operation& op, const std::vector<bool>& scratch);
  void prepare(series& uses);
  [[nodiscard]] const array_view* find_ready(std::string_view name);
  [[nodiscard]] bool find_alike(series& uses, std::span<const std::string_view> names);
  array_view output_for(const std::string& name, array_spec spec, bool in_place);

  device_context& device_;
  gpu::backend* gpu_;  // Null unless the device is one.
  std::vector<pending_download> downloads_;
  absl::node_hash_map<std::string, variable> variables_;
  absl::node_hash_map<std::string, binding> bindings_;  // They hide variables of the same name.

  // The variables that series have asked for, in order. A step mostly asks for what the one before did, and a
  // right guess spares the hashing.
  std::vector<std::pair<const std::string, variable>*> asked_;
  std::size_t next_asked_ = 0;
};

}  // namespace troupe
