#include <troupe/kernels/cpu/cpu_backend.hpp>
#include <troupe/kernels/cpu/simd.hpp>
#include <troupe/messages/array.hpp>
#include <troupe/messages/threads/thread_pool.hpp>

#include <fmt/format.h>
#include <unistd.h>

namespace troupe {
namespace {

class cpu_backend final : public device_backend {
public:
  explicit cpu_backend(int threads) : pool_{threads} {}

  [[nodiscard]] std::string description() const override {
    return fmt::format("{}, {} thread{}", cpu::instruction_set(), pool_.threads(),
                       pool_.threads() == 1 ? "" : "s");
  }

  [[nodiscard]] std::int64_t memory_bytes() const override { return memory_bytes_; }

  [[nodiscard]] std::shared_ptr<void> allocate(std::int64_t bytes) override {
    const auto memory = std::make_shared<array>(array::allocate({element_type::uint8, {bytes}}));
    return {memory, memory->writable().writable_data()};
  }

protected:
  void run_tasks(std::int64_t count, const std::function<void(std::int64_t)>& task) override {
    pool_.run(count, task);
  }

private:
  thread_pool pool_;
  std::int64_t memory_bytes_ = std::int64_t{sysconf(_SC_PHYS_PAGES)} * sysconf(_SC_PAGESIZE);
};

}  // namespace

std::unique_ptr<device_backend> make_cpu_backend(int threads) {
  return std::make_unique<cpu_backend>(threads);
}

}  // namespace troupe
