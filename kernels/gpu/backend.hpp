#pragma once

#include <troupe/kernels/device_backend.hpp>
#include <troupe/kernels/gpu/batch.hpp>
#include <troupe/kernels/gpu/pinned_copy_ring.hpp>
#include <troupe/messages/array_view.hpp>

#include <exception>
#include <functional>

namespace troupe::gpu {

/// A queue of work on a GPU, with three streams: one for kernels, and one for copies each way. Its functions
/// return once their work is queued, unless they say otherwise. It makes no context until it is first used.
///
/// Memory may be dropped as soon as its last use is queued.
class backend final : public device_backend {
public:
  explicit backend(std::shared_ptr<driver> card) : card_{std::move(card)} {}

  /// Waits for what is queued.
  ~backend() override;

  backend(const backend&) = delete;
  backend& operator=(const backend&) = delete;

  /// For the kernels of the built-in operators. Throws if someone's own backend has taken the type "GPU".
  [[nodiscard]] static backend& of(device_backend& device);

  [[nodiscard]] const std::shared_ptr<driver>& card() const noexcept { return card_; }

  [[nodiscard]] std::string description() const override { return card_->description(); }
  [[nodiscard]] std::int64_t memory_bytes() const override { return card_->memory_bytes(); }
  [[nodiscard]] bool uses_host_memory() const override { return false; }

  [[nodiscard]] std::shared_ptr<void> allocate(std::int64_t bytes) override;

  /// Memory for a client's array: any stream may use it at once, and it is freed as soon as it is dropped.
  [[nodiscard]] std::shared_ptr<void> allocate_apart(std::int64_t bytes) {
    return own().memory->allocate_apart(bytes);
  }

  /// New memory with these contents. The copy does not wait for earlier kernels.
  [[nodiscard]] std::shared_ptr<void> allocate_copy(byte_range source);

  void copy_to_device(byte_range source, std::byte* target) override;
  void copy_within(const std::byte* source, std::byte* target, std::int64_t bytes);

  /// These three block.
  void sync() override;
  void copy_to_host(const std::byte* source, std::span<std::byte> target) override;
  void fetch(std::span<const download> downloads);

  /// Later work waits for the stream of a view on this GPU. Between two calls of `finish`, each stream counts
  /// once.
  void accept(const array_view& memory);

  [[nodiscard]] std::optional<std::uint64_t> stream() override;

  void run(const launch& work) { card_->run(work, flush()); }
  void multiply(const matrix_product& work) { card_->multiply(work, flush()); }

  /// Holds a job back, in case the next ones can share its launch.
  template <class Kernel, class Job>
  void run(const Kernel& kernel, const Job& job, footprint touched) {
    while (!held_.try_add(kernel, job, touched)) {  // An empty batch takes any.
      flush();
    }
  }

  /// A cell that is -1 until a kernel writes to it. If one has, the next `finish` calls `complain`, which
  /// throws.
  [[nodiscard]] std::int64_t* watch(std::function<void(std::int64_t)> complain);

  /// Returns a function that waits for all work so far, makes the downloads, and throws if anything has
  /// failed. That may run on any thread, also after this object has gone. Nothing may write to the sources
  /// meanwhile.
  [[nodiscard]] std::function<void()> finish(std::vector<download> downloads);

  /// Frees the memory that has been dropped. Call it when no job is held back.
  void collect() noexcept;

  /// What a `mirror` copies with.
  [[nodiscard]] const std::shared_ptr<pinned_pool>& pinned() { return own().pinned; }
  [[nodiscard]] stream_id upload_stream() { return own().uploads.stream(); }
  [[nodiscard]] stream_id download_stream() { return own().downloads->stream(); }

private:
  struct resources {
    explicit resources(const std::shared_ptr<driver>& card);

    std::shared_ptr<device_pool> memory;
    std::shared_ptr<pinned_pool> pinned;
    pinned_copy_ring uploads;
    std::shared_ptr<pinned_copy_ring> downloads;
  };

  resources& own();
  void settle() noexcept;
  void join_uploads();
  [[nodiscard]] std::shared_ptr<void> allocate_on(stream_id stream, std::int64_t bytes);

  /// Puts all earlier work ahead of what comes next on the kernels' stream, and gives that.
  stream_id flush();

  std::shared_ptr<driver> card_;
  std::optional<resources> resources_;
  batch held_;
  bool uploading_ = false;      // The kernels' stream has yet to wait for some upload.
  std::exception_ptr dropped_;  // Why jobs that were held back have never run.
  std::vector<std::function<void()>> checks_;
  std::vector<std::uint64_t> awaited_;
};

}  // namespace troupe::gpu
