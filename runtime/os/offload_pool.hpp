#pragma once

#include <troupe/runtime/os/quiet_thread.hpp>

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace troupe {

/// Threads for work that blocks. They start as they are needed.
class offload_pool {
public:
  /// With no threads of its own, one must call `serve`.
  explicit offload_pool(std::size_t max_threads) : max_threads_{max_threads} {}

  void add(std::function<void()> work) {
    const std::lock_guard lock{mutex_};
    queue_.push_back(std::move(work));
    if (idle_ < queue_.size() && threads_.size() < max_threads_) {
      threads_.push_back(start_quiet_thread("troupe-offload", [this] { serve(); }));
    }
    changed_.notify_one();
  }

  /// Returns when all work is done, with whether there were any threads.
  bool finish() {
    std::unique_lock lock{mutex_};
    const bool had_threads = !threads_.empty();
    finishing_ = true;
    changed_.notify_all();
    while (!threads_.empty()) {
      std::thread last = std::move(threads_.back());
      threads_.pop_back();
      lock.unlock();
      last.join();
      lock.lock();
    }
    return had_threads;
  }

  /// Whether work waits, or `finish` does.
  [[nodiscard]] bool is_needed() {
    const std::lock_guard lock{mutex_};
    return finishing_ || !queue_.empty();
  }

  /// Works until `finish`.
  void serve() {
    std::unique_lock lock{mutex_};
    while (true) {
      ++idle_;
      changed_.wait(lock, [&] { return finishing_ || !queue_.empty(); });
      --idle_;
      if (queue_.empty()) {
        return;
      }
      std::function<void()> work = std::move(queue_.front());
      queue_.pop_front();
      lock.unlock();
      std::exchange(work, nullptr)();
      lock.lock();
    }
  }

private:
  std::size_t max_threads_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> queue_;
  std::vector<std::thread> threads_;
  std::size_t idle_ = 0;
  bool finishing_ = false;
};

}  // namespace troupe
