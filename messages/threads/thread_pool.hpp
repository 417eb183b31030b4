#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace troupe {

/// Shares numbered tasks between the calling thread and helpers, which start when first needed and sleep in
/// between. One caller at a time.
class thread_pool {
public:
  /// `threads` counts the caller. A thread with nothing to do looks for more during `patience`, before it
  /// sleeps. That pays where a task takes no longer than waking a thread.
  explicit thread_pool(int threads, std::chrono::microseconds patience = {})
      : threads_{threads}, patience_{patience} {}
  ~thread_pool();

  thread_pool(const thread_pool&) = delete;
  thread_pool& operator=(const thread_pool&) = delete;

  [[nodiscard]] int threads() const noexcept { return threads_; }

  /// Helpers that have started stay.
  void set_threads(int threads) noexcept { threads_ = threads; }

  /// Calls `task` with each of `[0, count)`. If a task throws, those not yet started are dropped, and the
  /// exception is rethrown here.
  void run(std::int64_t count, const std::function<void(std::int64_t)>& task);

private:
  void start_helpers(std::int64_t count);
  void help();
  void work(std::unique_lock<std::mutex>& lock);

  /// Lets go of the lock until `is_over`, or until the patience is used up.
  void linger(std::unique_lock<std::mutex>& lock, const std::function<bool()>& is_over) const;

  int threads_;
  std::chrono::microseconds patience_;
  std::mutex mutex_;
  std::condition_variable has_work_;
  std::condition_variable finished_;
  const std::function<void(std::int64_t)>* task_ = nullptr;
  std::int64_t next_ = 0;
  std::int64_t count_ = 0;
  std::atomic<int> running_ = 0;
  std::atomic<std::uint64_t> runs_ = 0;
  std::exception_ptr thrown_;
  bool stopping_ = false;
  std::vector<std::jthread> helpers_;
};

}  // namespace troupe
