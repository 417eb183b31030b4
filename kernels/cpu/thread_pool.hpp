#pragma once

#include <condition_variable>
#include <cstdint>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace troupe::cpu {

/// Shares numbered tasks between the calling thread and helpers, which start when first needed and sleep in
/// between. One caller at a time.
class thread_pool {
public:
  /// `threads` counts the caller.
  explicit thread_pool(int threads) : threads_{threads} {}
  ~thread_pool();

  thread_pool(const thread_pool&) = delete;
  thread_pool& operator=(const thread_pool&) = delete;

  [[nodiscard]] int threads() const noexcept { return threads_; }

  /// Calls `task` with each of `[0, count)`. If a task throws, those not yet started are dropped, and the
  /// exception is rethrown here.
  void run(std::int64_t count, const std::function<void(std::int64_t)>& task);

private:
  void help();
  void work(std::unique_lock<std::mutex>& lock);

  int threads_;
  std::mutex mutex_;
  std::condition_variable has_work_;
  std::condition_variable finished_;
  const std::function<void(std::int64_t)>* task_ = nullptr;
  std::int64_t next_ = 0;
  std::int64_t count_ = 0;
  int running_ = 0;
  std::exception_ptr thrown_;
  bool stopping_ = false;
  std::vector<std::jthread> helpers_;
};

}  // namespace troupe::cpu
