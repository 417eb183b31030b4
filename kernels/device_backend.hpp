#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>

namespace troupe {

/// One piece of hardware: its memory, and its queue of work. Derive from this to add a type of device. Only
/// the device's own actor, and the kernels that it runs, call these functions.
class device_backend {
public:
  virtual ~device_backend() = default;

  /// For people to read, such as "AVX-512, 8 threads".
  [[nodiscard]] virtual std::string description() const = 0;

  /// The device actor refuses to hold more than this.
  [[nodiscard]] virtual std::int64_t memory_bytes() const = 0;

  /// Memory aligned to 64 bytes, freed when the last copy of the pointer goes. Throws if there is none.
  [[nodiscard]] virtual std::shared_ptr<void> allocate(std::int64_t bytes) = 0;

  /// Returns when all work that kernels have started has finished. Throws if any of it failed.
  virtual void sync() {}

  /// For a GPU's kernels: the `cudaStream_t` on which to queue their work. They need not wait for it.
  [[nodiscard]] virtual std::optional<std::uint64_t> stream() { return std::nullopt; }

  /// Whether kernels can work on host memory, and the host can read the device's. If not, override the two
  /// copies as well, and kernels see views that are `on_gpu()`.
  [[nodiscard]] virtual bool uses_host_memory() const { return true; }

  virtual void copy_to_device(std::span<const std::byte> source, std::byte* target) {
    std::memcpy(target, source.data(), source.size());
  }

  virtual void copy_to_host(const std::byte* source, std::span<std::byte> target) {
    std::memcpy(target.data(), source, target.size());
  }

  /// Calls `work(first, count)` for consecutive parts of `[0, size)`, each `part_size` long but for the last,
  /// perhaps on several threads. The parts do not depend on the number of threads.
  void for_each_part(std::int64_t size, std::int64_t part_size,
                     const std::function<void(std::int64_t, std::int64_t)>& work) {
    run_tasks((size + part_size - 1) / part_size, [&](std::int64_t task) {
      const std::int64_t first = task * part_size;
      work(first, size - first < part_size ? size - first : part_size);
    });
  }

protected:
  /// Calls `task` with each of `[0, count)`, in any order, and returns when all calls have.
  virtual void run_tasks(std::int64_t count, const std::function<void(std::int64_t)>& task) {
    for (std::int64_t index = 0; index < count; ++index) {
      task(index);
    }
  }
};

}  // namespace troupe
