#pragma once

#include <troupe/kernels/gpu/launch.hpp>

#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace troupe::gpu {

class nccl;

/// As in the array interface: 1 and 2 are the default streams.
enum class stream_id : std::uint64_t {};

/// A point in a stream.
using event = std::shared_ptr<void>;

/// c = op(a) * op(b) + keep * c, in the terms of BLAS: the matrices are column-major, and c is m by n.
struct matrix_product {
  bool transpose_a;
  bool transpose_b;
  std::int64_t m;
  std::int64_t n;
  std::int64_t k;
  const float* a;
  std::int64_t a_stride;
  const float* b;
  std::int64_t b_stride;
  float keep;
  float* c;
};

/// The compute capability of the oldest card that the kernels are built for.
inline constexpr int oldest_capability = 75;

/// One GPU, as CUDA offers it. Everything above this is shared by real GPUs and fake ones.
///
/// Any thread may call. What takes a stream is only queued, and streams run in no order but that of `wait`.
/// Failures throw, or are left for the next call to find where a function may not.
class driver {
public:
  virtual ~driver() = default;

  [[nodiscard]] virtual std::string description() const = 0;
  [[nodiscard]] virtual std::int64_t memory_bytes() const = 0;

  /// Such as 90 for sm_90.
  [[nodiscard]] virtual int capability() const = 0;

  /// Whether its kernels need no check against known answers.
  [[nodiscard]] virtual bool is_trusted() const { return false; }

  /// How much to copy at a time, so that the host's part of a transfer overlaps the GPU's.
  [[nodiscard]] virtual std::int64_t chunk_bytes() const = 0;

  /// Whether a failure has ruined the context, after which every call fails.
  [[nodiscard]] virtual bool is_broken() const = 0;

  [[nodiscard]] virtual bool owns(const void* address) = 0;

  [[nodiscard]] virtual stream_id make_stream() = 0;

  /// Waits for the stream first.
  virtual void destroy(stream_id stream) noexcept = 0;

  [[nodiscard]] virtual event record(stream_id stream) = 0;
  virtual void wait(stream_id stream, const event& point) = 0;

  [[nodiscard]] virtual bool is_done(const event& point) = 0;

  /// These block. `await` is for a thread that has nothing else to do.
  virtual void drain(stream_id stream) = 0;
  virtual void drain_all() = 0;
  virtual void finish(const event& point) = 0;
  virtual void await(const event& point) = 0;

  /// The memory may be used from the one point in a stream to the other.
  [[nodiscard]] virtual void* allocate(std::int64_t bytes, stream_id stream) = 0;
  virtual void release(void* memory, stream_id stream) noexcept = 0;

  /// Host memory that the GPU can reach.
  [[nodiscard]] virtual void* allocate_pinned(std::int64_t bytes) = 0;
  virtual void release_pinned(void* memory) noexcept = 0;

  /// Each end is this GPU's memory, or pinned.
  virtual void copy(void* target, const void* source, std::int64_t bytes, stream_id stream) = 0;

  virtual void run(const launch& work, stream_id stream) = 0;
  virtual void multiply(const matrix_product& work, stream_id stream) = 0;

  /// Throws if there is none that fits.
  [[nodiscard]] virtual std::unique_ptr<nccl> load_nccl() = 0;

  /// Drains a stream, or all, where a failure would have nothing to add.
  void settle(std::optional<stream_id> stream = std::nullopt) noexcept {
    try {
      stream ? drain(*stream) : drain_all();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): a broken context runs nothing.
    }
  }
};

/// This machine's GPUs, in CUDA's order, those that are too old included. Throws `errc::not_found`, with the
/// reason, if there are none.
[[nodiscard]] std::vector<std::shared_ptr<driver>> find_gpus();

}  // namespace troupe::gpu
