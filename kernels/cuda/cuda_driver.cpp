#include <troupe/kernels/cuda/cublas.hpp>
#include <troupe/kernels/cuda/driver_api.hpp>
#include <troupe/kernels/cuda/grid.hpp>
#include <troupe/kernels/cuda/nccl_library.hpp>

#include <atomic>
#include <bit>
#include <chrono>
#include <limits>
#include <mutex>
#include <optional>
#include <thread>

namespace troupe::gpu {
namespace {

cudaStream_t native(stream_id stream) {
  return std::bit_cast<cudaStream_t>(stream);
}

cudaEvent_t native(const event& point) {
  return static_cast<cudaEvent_t>(point.get());
}

class cuda_driver final : public driver, public std::enable_shared_from_this<cuda_driver> {
public:
  cuda_driver(int ordinal, const cudaDeviceProp& properties)
      : ordinal_{ordinal},
        description_{fmt::format("{}, sm_{}{}", properties.name, properties.major, properties.minor)},
        capability_{(properties.major * 10) + properties.minor},
        memory_bytes_{static_cast<std::int64_t>(properties.totalGlobalMem)} {}

  ~cuda_driver() override {
    if (blas_ || pool_ != nullptr) {
      clean_up("cudaMemPoolDestroy", [this] {
        blas_.reset();
        return pool_ == nullptr ? cudaSuccess : cudaMemPoolDestroy(pool_);
      });
    }
  }

  cuda_driver(const cuda_driver&) = delete;
  cuda_driver& operator=(const cuda_driver&) = delete;

  [[nodiscard]] std::string description() const override { return description_; }
  [[nodiscard]] std::int64_t memory_bytes() const override { return memory_bytes_; }
  [[nodiscard]] int capability() const override { return capability_; }
  [[nodiscard]] std::int64_t chunk_bytes() const override { return std::int64_t{2} << 20; }
  [[nodiscard]] bool is_broken() const override { return broken_; }

  [[nodiscard]] bool owns(const void* address) override {
    return driver_api::loaded().owner_of(address) == ordinal_;
  }

  [[nodiscard]] stream_id make_stream() override {
    cudaStream_t made = nullptr;
    call("cudaStreamCreate", [&] { return cudaStreamCreateWithFlags(&made, cudaStreamNonBlocking); });
    return stream_id{reinterpret_cast<std::uint64_t>(made)};
  }

  void destroy(stream_id stream) noexcept override {
    settle(stream);
    clean_up("cudaStreamDestroy", [&] { return cudaStreamDestroy(native(stream)); });
  }

  [[nodiscard]] event record(stream_id stream) override {
    cudaEvent_t made = nullptr;
    call("cudaEventCreate", [&] { return cudaEventCreateWithFlags(&made, cudaEventDisableTiming); });
    event point{made, [self = shared_from_this()](cudaEvent_t old) {
                  self->clean_up("cudaEventDestroy", [old] { return cudaEventDestroy(old); });
                }};
    call("cudaEventRecord", [&] { return cudaEventRecord(made, native(stream)); });
    return point;
  }

  void wait(stream_id stream, const event& point) override {
    call("cudaStreamWaitEvent", [&] { return cudaStreamWaitEvent(native(stream), native(point)); });
  }

  void drain(stream_id stream) override {
    call("cudaStreamSynchronize", [&] { return cudaStreamSynchronize(native(stream)); });
  }

  void drain_all() override { call("cudaDeviceSynchronize", cudaDeviceSynchronize); }

  void finish(const event& point) override {
    call("cudaEventSynchronize", [&] { return cudaEventSynchronize(native(point)); });
  }

  // cudaEventSynchronize would spin for as long as the kernels take.
  void await(const event& point) override {
    using namespace std::chrono_literals;
    for (const auto start = std::chrono::steady_clock::now(); !is_done(point);) {
      if (std::chrono::steady_clock::now() - start > 200us) {
        std::this_thread::sleep_for(20us);
      }
    }
  }

  [[nodiscard]] bool is_done(const event& point) override {
    cudaError_t status = cudaSuccess;
    call("cudaEventQuery", [&] {
      status = cudaEventQuery(native(point));
      if (status == cudaSuccess) {
        // Returns at once. compute-sanitizer takes this for a wait, and the query for none.
        return cudaEventSynchronize(native(point));
      }
      return status == cudaErrorNotReady ? cudaSuccess : status;
    });
    return status == cudaSuccess;
  }

  [[nodiscard]] void* allocate(std::int64_t bytes, stream_id stream) override {
    void* memory = nullptr;
    call("cudaMallocFromPoolAsync",
         [&] { return cudaMallocFromPoolAsync(&memory, bytes, pool(), native(stream)); });
    return memory;
  }

  void release(void* memory, stream_id stream) noexcept override {
    clean_up("cudaFreeAsync", [&] { return cudaFreeAsync(memory, native(stream)); });
  }

  [[nodiscard]] void* allocate_pinned(std::int64_t bytes) override {
    void* memory = nullptr;
    call("cudaHostAlloc", [&] { return cudaHostAlloc(&memory, bytes, cudaHostAllocMapped); });
    return memory;
  }

  void release_pinned(void* memory) noexcept override {
    clean_up("cudaFreeHost", [&] { return cudaFreeHost(memory); });
  }

  void copy(void* target, const void* source, std::int64_t bytes, stream_id stream) override {
    call("cudaMemcpyAsync",
         [&] { return cudaMemcpyAsync(target, source, bytes, cudaMemcpyDefault, native(stream)); });
  }

  void run(const launch& work, stream_id stream) override {
    call("cudaLaunchKernel", [&] { return launch_grid(work, native(stream)); });
  }

  void multiply(const matrix_product& work, stream_id stream) override {
    call("cuBLAS", [&] {
      const std::lock_guard lock{mutex_};
      (blas_ ? *blas_ : blas_.emplace()).multiply(work, native(stream));
      return cudaSuccess;
    });
  }

  [[nodiscard]] std::unique_ptr<nccl> load_nccl() override {
    return load_nccl_library([self = shared_from_this()](const std::function<void()>& work) {
      self->call("NCCL", [&] {
        work();
        return cudaSuccess;
      });
    });
  }

private:
  [[noreturn]] static void complain(cudaError_t status, std::string_view name) {
    fail(status == cudaErrorMemoryAllocation ? errc::out_of_memory : errc::system, "{}: {}", name,
         cudaGetErrorString(status));
  }

  void check(cudaError_t status, std::string_view name) {
    if (status == cudaSuccess) {
      return;
    }
    // Some errors ruin the context, and they are those that a harmless call then gives too.
    std::ignore = cudaGetLastError();
    if (const cudaError_t probe = cudaStreamQuery(cudaStreamLegacy);
        probe != cudaSuccess && probe != cudaErrorNotReady && probe != cudaErrorMemoryAllocation) {
      broken_ = true;
    }
    complain(status, name);
  }

  /// Makes one call of CUDA's with this GPU current.
  template <class Work>
  void call(std::string_view name, const Work& work) {
    const context_restorer restorer;
    if (const cudaError_t status = cudaSetDevice(ordinal_); status != cudaSuccess) {
      broken_ = broken_ || status != cudaErrorMemoryAllocation;
      complain(status, "cudaSetDevice");
    }
    check(work(), name);
  }

  /// A context that cannot even free things is of no more use.
  template <class Work>
  void clean_up(std::string_view name, const Work& work) noexcept {
    try {
      call(name, work);
    } catch (const std::exception&) {
      broken_ = true;
    }
  }

  /// Our own, so that its settings touch no other library. It keeps what is freed for the next step.
  cudaMemPool_t pool() {
    const std::lock_guard lock{mutex_};
    if (pool_ == nullptr) {
      cudaMemPoolProps properties{};
      properties.allocType = cudaMemAllocationTypePinned;
      properties.location.type = cudaMemLocationTypeDevice;
      properties.location.id = ordinal_;
      check(cudaMemPoolCreate(&pool_, &properties), "cudaMemPoolCreate");
      std::uint64_t kept = std::numeric_limits<std::uint64_t>::max();
      check(cudaMemPoolSetAttribute(pool_, cudaMemPoolAttrReleaseThreshold, &kept),
            "cudaMemPoolSetAttribute");
    }
    return pool_;
  }

  int ordinal_;
  std::string description_;
  int capability_;
  std::int64_t memory_bytes_;
  std::atomic<bool> broken_ = false;
  std::mutex mutex_;  // For the two below.
  cudaMemPool_t pool_ = nullptr;
  std::optional<cublas> blas_;
};

void check_search(cudaError_t status) {
  if (status == cudaSuccess) {
    return;
  }
  int version = 0;
  if (cudaDriverGetVersion(&version) == cudaSuccess && version == 0) {
    fail(errc::not_found, "no NVIDIA driver is installed");
  }
  if (status == cudaErrorInsufficientDriver) {
    fail(errc::not_found, "the NVIDIA driver is for CUDA {}.{}, and this build needs {}.0", version / 1000,
         version % 1000 / 10, CUDART_VERSION / 1000);
  }
  fail(errc::not_found, "{}", cudaGetErrorString(status));
}

}  // namespace

std::vector<std::shared_ptr<driver>> find_gpus() {
  int count = 0;
  check_search(cudaGetDeviceCount(&count));
  std::vector<std::shared_ptr<driver>> found;
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    cudaDeviceProp properties{};
    check_search(cudaGetDeviceProperties(&properties, ordinal));
    found.push_back(std::make_shared<cuda_driver>(ordinal, properties));
  }
  return found;
}

}  // namespace troupe::gpu
