#pragma once

// Part of troupe::testing. docs/gpu.md is the guide.

#include <troupe/kernels/device_registry.hpp>
#include <troupe/messages/array.hpp>
#include <troupe/runtime/node.hpp>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

namespace troupe {
namespace gpu {
class fake_driver;
}

namespace testing {

/// What links the fake GPUs of one process, such as those of a simulation's nodes.
enum class fake_nccl : std::uint8_t { none, sound, flips_a_bit };

struct fake_gpu_options {
  std::int64_t memory_bytes = std::int64_t{1} << 30;

  /// How long after each message its device actor hears that the work is done, on the node's clock.
  duration delay = std::chrono::milliseconds{1};

  /// Its compute capability, such as 90 for sm_90.
  int capability = 90;

  fake_nccl nccl = fake_nccl::none;
};

/// Stands in for CUDA, under the real device actor and the real kernels. It completes everything as late as
/// it may: a stream runs only when something waits for it, so a missing wait reads NaNs. Copies are handles
/// to one GPU.
///
///     const troupe::testing::fake_gpu card{node};
///     const troupe::device_manager devices{node, {.devices = troupe::testing::devices_with({card})}};
class fake_gpu {
public:
  explicit fake_gpu(node& home, const fake_gpu_options& options = {});

  /// An array in this GPU's memory, with these values. Its views name `stream`.
  [[nodiscard]] array upload(const array_view& values,
                             std::optional<std::uint64_t> stream = std::nullopt) const;

  /// What is in that memory now, with no wait for any stream.
  [[nodiscard]] array peek(const array_view& memory) const;

  /// Queues `work` on stream 1, 2 or one that `make_stream` gave, as a kernel of yours would be. It may use
  /// the addresses of this GPU's memory, and may not call the GPU.
  void enqueue(std::uint64_t stream, std::function<void()> work) const;
  [[nodiscard]] std::uint64_t make_stream() const;

  /// Lets that many calls of the driver pass, and fails the next. The GPU stays usable.
  void fail_after(std::int64_t calls) const;

  /// As an illegal address does: what is queued never runs, and every later call fails.
  void break_context() const;

  /// As a fault of NCCL's network does: its communicators on this GPU report an error.
  void break_nccl() const;

  struct tally {
    std::int64_t calls;  ///< Those that `fail_after` counts.
    std::int64_t kernels_queued;
    std::int64_t kernels_run;
    std::int64_t bytes_uploaded;
    std::int64_t bytes_downloaded;
    std::int64_t bytes_in_use;
    std::int64_t pinnings;          ///< How often host memory was pinned.
    std::int64_t bytes_from_cards;  ///< Through NCCL.
  };
  [[nodiscard]] tally counts() const;

private:
  friend device_registry devices_with(const std::vector<fake_gpu>& gpus);

  std::shared_ptr<gpu::fake_driver> driver_;
};

/// The cards of one host. Each refuses the streams of the others, and breaks if it has to copy their memory.
[[nodiscard]] std::vector<fake_gpu> fake_gpus(node& home, int count, const fake_gpu_options& options = {});

/// The CPU, and these as the GPUs.
[[nodiscard]] device_registry devices_with(const std::vector<fake_gpu>& gpus);

}  // namespace testing
}  // namespace troupe
