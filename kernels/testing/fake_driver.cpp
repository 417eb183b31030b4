#include <troupe/kernels/testing/fake_driver.hpp>
#include <troupe/kernels/testing/fake_nccl.hpp>
#include <troupe/messages/text/fail.hpp>

#include <atomic>
#include <cstring>
#include <new>

namespace troupe::gpu {
namespace {

constexpr std::align_val_t region_alignment{256};

void multiply_on_host(const matrix_product& work) {
  for (std::int64_t column = 0; column < work.n; ++column) {
    float* totals = work.c + (column * work.m);
    for (std::int64_t row = 0; row < work.m; ++row) {
      float total = work.keep == 0 ? 0 : work.keep * totals[row];
      for (std::int64_t i = 0; i < work.k; ++i) {
        total += work.a[work.transpose_a ? i + (row * work.a_stride) : row + (i * work.a_stride)] *
                 work.b[work.transpose_b ? column + (i * work.b_stride) : i + (column * work.b_stride)];
      }
      totals[row] = total;
    }
  }
}

}  // namespace

fake_driver::~fake_driver() {
  while (!regions_.empty()) {
    remove_region(const_cast<std::byte*>(regions_.begin()->first));
  }
}

fake_driver::tally fake_driver::counts() const {
  const std::lock_guard lock{mutex_};
  return counts_;
}

void fake_driver::fail_after(std::int64_t calls) {
  const std::lock_guard lock{mutex_};
  failing_call_ = counts_.calls + calls;
}

void fake_driver::break_context(const std::string& cause) {
  const std::lock_guard lock{mutex_};
  fault_ = cause;
}

void fake_driver::hold(stream_id stream) {
  const std::lock_guard lock{mutex_};
  backlog_of(stream).holds.push_back(end_of(stream).done);
  backlog_of(stream).work.emplace_back([] {});
}

void fake_driver::let_go(stream_id stream, std::int64_t bytes) {
  const std::lock_guard lock{mutex_};
  counts_.bytes_from_cards += bytes;
  backlog_of(stream).holds.pop_front();
  run_to(end_of(stream));
}

bool fake_driver::is_usable(std::span<const std::byte> memory) const {
  const std::lock_guard lock{mutex_};
  const region* found = region_of(memory.data(), std::ssize(memory));
  return found != nullptr && found->usable && !found->pinned;
}

std::unique_ptr<nccl> fake_driver::load_nccl() {
  if (traits_.nccl == nccl_kind::none) {
    fail(errc::not_found, "this fake GPU has no NCCL");
  }
  return make_fake_nccl(*this, traits_.nccl == nccl_kind::flips_a_bit, traits_.pause);
}

bool fake_driver::is_broken() const {
  const std::lock_guard lock{mutex_};
  return fault_.has_value();
}

void fake_driver::check_whole() const {
  if (fault_) {
    fail(errc::system, "fake GPU: {}", *fault_);
  }
}

std::unique_lock<std::mutex> fake_driver::begin_call(std::string_view name) {
  std::unique_lock lock{mutex_};
  check_whole();
  if (counts_.calls++ == failing_call_) {
    fail(errc::system, "fake GPU: the test has failed a call of {}", name);
  }
  return lock;
}

fake_driver::backlog& fake_driver::backlog_of(stream_id stream) {
  const auto found = streams_.find(stream);
  if (found == streams_.end()) {
    refuse("fake GPU: there is no stream {}", static_cast<std::uint64_t>(stream));
  }
  return found->second;
}

fake_driver::mark fake_driver::end_of(stream_id stream) {
  const backlog& queued = backlog_of(stream);
  return {stream, queued.done + queued.work.size()};
}

void fake_driver::run_to(const mark& point) {
  for (backlog& queued = backlog_of(point.stream); queued.done < point.done && !fault_; ++queued.done) {
    if (!queued.holds.empty() && queued.holds.front() == queued.done) {
      return;
    }
    const std::function<void()> next = std::move(queued.work.front());
    queued.work.pop_front();
    next();
  }
}

void fake_driver::enqueue(stream_id stream, std::function<void()> work) {
  const std::lock_guard lock{mutex_};
  backlog_of(stream).work.push_back(std::move(work));
}

stream_id fake_driver::make_stream() {
  const auto lock = begin_call("make_stream");
  static std::atomic<std::uint64_t> next = 3;  // Over all fakes, as CUDA's handles are.
  return streams_.try_emplace(stream_id{next++}).first->first;
}

event fake_driver::record(stream_id stream) {
  const auto lock = begin_call("record");
  return std::make_shared<mark>(end_of(stream));
}

void fake_driver::wait(stream_id stream, const event& point) {
  const auto lock = begin_call("wait");
  backlog_of(stream).work.emplace_back([this, point] { run_to(*static_cast<const mark*>(point.get())); });
}

bool fake_driver::is_done(const event& point) {
  const auto lock = begin_call("is_done");
  const mark& wanted = *static_cast<const mark*>(point.get());
  return backlog_of(wanted.stream).done >= wanted.done;
}

void fake_driver::drain(stream_id stream) {
  const std::lock_guard lock{mutex_};
  if (!backlog_of(stream).holds.empty()) {
    fault_ = "a wait for NCCL's kernel would hang if its peer were lost";
  }
  run_to(end_of(stream));
  check_whole();
}

void fake_driver::drain_all() {
  const std::lock_guard lock{mutex_};
  for (const auto& [stream, queued] : streams_) {
    run_to(end_of(stream));
  }
  check_whole();
}

void fake_driver::finish(const event& point) {
  const std::lock_guard lock{mutex_};
  run_to(*static_cast<const mark*>(point.get()));
  check_whole();
}

void fake_driver::await(const event& point) {
  traits_.pause();
  drain(static_cast<const mark*>(point.get())->stream);  // Later kernels get ahead of the waiter's copies.
}

// Exactly as large as asked, so that AddressSanitizer sees a kernel that strays.
void* fake_driver::add_region(std::int64_t bytes, bool pinned) {
  void* memory = std::memset(::operator new(bytes, region_alignment), 0xFF, bytes);
  regions_.emplace(static_cast<const std::byte*>(memory), region{bytes, pinned, pinned});
  return memory;
}

void fake_driver::remove_region(void* memory) {
  const region removed = regions_.extract(static_cast<const std::byte*>(memory)).mapped();
  held_bytes_ -= removed.pinned ? 0 : removed.bytes;
  ::operator delete(memory, region_alignment);
}

const fake_driver::region* fake_driver::region_of(const void* address, std::int64_t bytes) const {
  const auto* start = static_cast<const std::byte*>(address);
  const auto next = regions_.upper_bound(start);
  if (next == regions_.begin()) {
    return nullptr;
  }
  const auto& [first, found] = *std::prev(next);
  return start + bytes <= first + found.bytes ? &found : nullptr;
}

bool fake_driver::owns(const void* address) {
  const std::lock_guard lock{mutex_};
  const region* found = region_of(address, 1);
  return found != nullptr && !found->pinned;
}

void* fake_driver::allocate(std::int64_t bytes, stream_id stream) {
  const auto lock = begin_call("allocate");
  if (bytes > traits_.memory_bytes - held_bytes_) {
    fail(errc::out_of_memory, "fake GPU: out of memory for {} bytes", bytes);
  }
  void* memory = add_region(bytes, false);
  held_bytes_ += bytes;
  counts_.bytes_in_use += bytes;
  backlog_of(stream).work.emplace_back(
      [this, memory] { regions_.at(static_cast<const std::byte*>(memory)).usable = true; });
  return memory;
}

void fake_driver::release(void* memory, stream_id stream) noexcept {
  const std::lock_guard lock{mutex_};
  counts_.bytes_in_use -= region_of(memory, 1)->bytes;
  backlog_of(stream).work.emplace_back([this, memory] {
    if (region_of(memory, 1)->usable) {
      remove_region(memory);
    } else {
      fault_ = "memory was released before its allocation";
    }
  });
}

void* fake_driver::allocate_pinned(std::int64_t bytes) {
  const auto lock = begin_call("allocate_pinned");
  ++counts_.pinnings;
  return add_region(bytes, true);
}

void fake_driver::release_pinned(void* memory) noexcept {
  const std::lock_guard lock{mutex_};
  remove_region(memory);
}

void fake_driver::copy(void* target, const void* source, std::int64_t bytes, stream_id stream) {
  const auto lock = begin_call("copy");
  backlog_of(stream).work.emplace_back([=, this] {
    const region* from = region_of(source, bytes);
    const region* to = region_of(target, bytes);
    if (from == nullptr || to == nullptr || !from->usable || !to->usable) {
      fault_ = "a copy touched memory that was neither pinned nor allocated at the time";
      return;
    }
    counts_.bytes_uploaded += from->pinned ? bytes : 0;
    counts_.bytes_downloaded += to->pinned ? bytes : 0;
    std::memcpy(target, source, bytes);
  });
}

void fake_driver::queue_kernel(stream_id stream, std::function<void()> work) {
  ++counts_.kernels_queued;
  backlog_of(stream).work.emplace_back([this, work = std::move(work)] {
    ++counts_.kernels_run;
    work();
  });
}

void fake_driver::run(const launch& work, stream_id stream) {
  const auto lock = begin_call("run");
  queue_kernel(stream, [this, work] { traits_.run_kernel(work); });
}

void fake_driver::multiply(const matrix_product& work, stream_id stream) {
  const auto lock = begin_call("multiply");
  if (std::min({work.m, work.n, work.k}) < 1 || work.a_stride < (work.transpose_a ? work.k : work.m) ||
      work.b_stride < (work.transpose_b ? work.n : work.k)) {
    refuse("fake GPU: a matrix product has sizes that BLAS refuses");
  }
  queue_kernel(stream, [work] { multiply_on_host(work); });
}

}  // namespace troupe::gpu
