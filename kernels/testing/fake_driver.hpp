#pragma once

#include <troupe/kernels/gpu/driver.hpp>
#include <troupe/kernels/testing/host_grid.hpp>

#include <atomic>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <span>

namespace troupe::gpu {

/// A GPU made of host memory, which is as unhelpful as CUDA's rules allow: nothing runs until somebody waits
/// for it, and then only that and what it waits for in turn; but during `await` the stream runs on to its
/// end. New memory is full of NaNs. A copy that touches memory outside its lifetime, or host memory that is
/// not pinned, breaks the context. Another fake's streams are refused.
class fake_driver final : public driver {
public:
  struct tally {
    std::int64_t calls = 0;  ///< Of those that can fail.
    std::int64_t kernels_queued = 0;
    std::int64_t kernels_run = 0;
    std::int64_t bytes_uploaded = 0;
    std::int64_t bytes_downloaded = 0;
    std::int64_t bytes_in_use = 0;
    std::int64_t pinnings = 0;
    std::int64_t bytes_from_cards = 0;
  };

  enum class nccl_kind : std::uint8_t { none, sound, flips_a_bit };

  struct traits {
    std::int64_t memory_bytes = std::int64_t{1} << 30;
    std::int64_t chunk_bytes = 4096;  ///< Small, so that small arrays take many.
    int capability = 90;
    bool trusted = true;
    nccl_kind nccl = nccl_kind::none;
    std::function<void()> pause = [] {};  ///< `await` calls it first.
    std::function<void(const launch&)> run_kernel = [](const launch& work) { run_on_host(work); };
  };

  explicit fake_driver(traits given) : traits_{std::move(given)} {}
  ~fake_driver() override;

  fake_driver(const fake_driver&) = delete;
  fake_driver& operator=(const fake_driver&) = delete;

  [[nodiscard]] tally counts() const;

  /// Lets that many calls pass, and fails the next.
  void fail_after(std::int64_t calls);
  void break_context(const std::string& cause = "the test has broken the context");
  void break_nccl() noexcept { is_nccl_broken_ = true; }
  [[nodiscard]] bool is_nccl_broken() const noexcept { return is_nccl_broken_; }
  /// The stream stops at this point until `let_go`, as at a kernel of NCCL's.
  void hold(stream_id stream);
  /// That kernel has received this much.
  void let_go(stream_id stream, std::int64_t bytes);
  [[nodiscard]] bool is_usable(std::span<const std::byte> memory) const;
  void enqueue(stream_id stream, std::function<void()> work);

  [[nodiscard]] std::string description() const override { return "a fake GPU"; }
  [[nodiscard]] std::int64_t memory_bytes() const override { return traits_.memory_bytes; }
  [[nodiscard]] int capability() const override { return traits_.capability; }
  [[nodiscard]] bool is_trusted() const override { return traits_.trusted; }
  [[nodiscard]] std::int64_t chunk_bytes() const override { return traits_.chunk_bytes; }
  [[nodiscard]] bool is_broken() const override;
  [[nodiscard]] bool owns(const void* address) override;
  [[nodiscard]] stream_id make_stream() override;
  void destroy(stream_id stream) noexcept override { settle(stream); }
  [[nodiscard]] event record(stream_id stream) override;
  void wait(stream_id stream, const event& point) override;
  [[nodiscard]] bool is_done(const event& point) override;
  void drain(stream_id stream) override;
  void drain_all() override;
  void finish(const event& point) override;
  void await(const event& point) override;
  [[nodiscard]] void* allocate(std::int64_t bytes, stream_id stream) override;
  void release(void* memory, stream_id stream) noexcept override;
  [[nodiscard]] void* allocate_pinned(std::int64_t bytes) override;
  void release_pinned(void* memory) noexcept override;
  void copy(void* target, const void* source, std::int64_t bytes, stream_id stream) override;
  void run(const launch& work, stream_id stream) override;
  void multiply(const matrix_product& work, stream_id stream) override;
  [[nodiscard]] std::unique_ptr<gpu::nccl> load_nccl() override;

private:
  struct backlog {
    std::deque<std::function<void()>> work;
    std::size_t done = 0;
    std::deque<std::size_t> holds;
  };

  struct mark {
    stream_id stream;
    std::size_t done;
  };

  struct region {
    std::int64_t bytes;
    bool pinned;
    bool usable;
  };

  /// Takes the lock, and throws if the context is broken or a failure is due.
  [[nodiscard]] std::unique_lock<std::mutex> begin_call(std::string_view name);
  void check_whole() const;
  [[nodiscard]] backlog& backlog_of(stream_id stream);
  [[nodiscard]] mark end_of(stream_id stream);
  void run_to(const mark& point);
  void queue_kernel(stream_id stream, std::function<void()> work);
  [[nodiscard]] void* add_region(std::int64_t bytes, bool pinned);
  void remove_region(void* memory);
  [[nodiscard]] const region* region_of(const void* address, std::int64_t bytes) const;

  traits traits_;
  mutable std::mutex mutex_;
  std::map<stream_id, backlog> streams_{{stream_id{1}, {}}, {stream_id{2}, {}}};
  std::map<const std::byte*, region> regions_;
  std::int64_t held_bytes_ = 0;  // With those whose release is still queued.
  tally counts_;
  std::int64_t failing_call_ = -1;
  std::optional<std::string> fault_;
  std::atomic<bool> is_nccl_broken_ = false;
};

}  // namespace troupe::gpu
