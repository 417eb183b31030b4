#include <troupe/actors/devices/fake_gpu.hpp>
#include <troupe/kernels/gpu/backend.hpp>
#include <troupe/kernels/testing/fake_driver.hpp>
#include <troupe/messages/text/fail.hpp>
#include <troupe/runtime/loop/environment.hpp>
#include <troupe/runtime/node.hpp>

namespace troupe::testing {
namespace {

/// Not by `node::sleep`, which needs the node to be there still.
void pause_on(const std::weak_ptr<environment>& clock, duration delay) {
  if (const auto home = clock.lock()) {
    const detail::loop_guard guard{home.get()};
    home->wait_at_most(delay, [] { return false; });
  }
}

}  // namespace

fake_gpu::fake_gpu(node& home, const fake_gpu_options& options)
    : driver_{std::make_shared<gpu::fake_driver>(gpu::fake_driver::traits{
          .memory_bytes = options.memory_bytes,
          .capability = options.capability,
          .nccl = static_cast<gpu::fake_driver::nccl_kind>(options.nccl),
          .pause = std::bind_front(pause_on, std::weak_ptr{detail::loop_of(home)}, options.delay)})} {}

array fake_gpu::upload(const array_view& values, std::optional<std::uint64_t> stream) const {
  if (values.size() == 0) {
    return array::adopt({nullptr, values.spec(), {.on_gpu = true, .stream = stream}}, nullptr);
  }
  const std::shared_ptr<void> memory =
      std::make_shared<gpu::device_pool>(driver_)->allocate_apart(values.size_bytes());
  values.copy_to({memory.get(), values.spec()});
  return array::adopt({memory.get(), values.spec(), {.on_gpu = true, .stream = stream}}, memory);
}

array fake_gpu::peek(const array_view& memory) const {
  if (memory.size() > 0 && !driver_->owns(memory.data())) {
    refuse("{} is not in this fake GPU's memory", to_string(memory.spec()));
  }
  return array::copy_of(
      {const_cast<std::byte*>(memory.data()), memory.spec(), {.strides = memory.strides()}});
}

void fake_gpu::enqueue(std::uint64_t stream, std::function<void()> work) const {
  driver_->enqueue(gpu::stream_id{stream}, std::move(work));
}

std::uint64_t fake_gpu::make_stream() const {
  return static_cast<std::uint64_t>(driver_->make_stream());
}

void fake_gpu::fail_after(std::int64_t calls) const {
  driver_->fail_after(calls);
}

void fake_gpu::break_context() const {
  driver_->break_context();
}

void fake_gpu::break_nccl() const {
  driver_->break_nccl();
}

fake_gpu::tally fake_gpu::counts() const {
  const auto [calls, queued, run, uploaded, downloaded, in_use, pinnings, from_cards] = driver_->counts();
  return {calls, queued, run, uploaded, downloaded, in_use, pinnings, from_cards};
}

std::vector<fake_gpu> fake_gpus(node& home, int count, const fake_gpu_options& options) {
  std::vector<fake_gpu> cards;
  while (std::ssize(cards) < count) {
    cards.emplace_back(home, options);
  }
  return cards;
}

device_registry devices_with(const std::vector<fake_gpu>& gpus) {
  device_registry registry;
  registry.add("CPU", device_registry::built_in().factory("CPU"));
  registry.add("GPU", [gpus](const device_resources&) {
    std::vector<std::unique_ptr<device_backend>> found;
    found.reserve(gpus.size());
    for (const fake_gpu& card : gpus) {
      found.push_back(std::make_unique<gpu::backend>(card.driver_));
    }
    return found;
  });
  return registry;
}

}  // namespace troupe::testing
