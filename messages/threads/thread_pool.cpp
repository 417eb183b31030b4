#include <troupe/messages/threads/blocked_signals.hpp>
#include <troupe/messages/threads/thread_pool.hpp>

#include <algorithm>
#include <system_error>
#include <utility>

namespace troupe {
namespace {

/// Its holders let go within nanoseconds, and to sleep on it would take microseconds.
void take(std::unique_lock<std::mutex>& lock) {
  while (!lock.try_lock()) {
    std::this_thread::yield();
  }
}

}  // namespace

thread_pool::~thread_pool() {
  const std::lock_guard lock{mutex_};
  stopping_ = true;
  has_work_.notify_all();
}

void thread_pool::run(std::int64_t count, const std::function<void(std::int64_t)>& task) {
  std::unique_lock lock{mutex_, std::defer_lock};
  take(lock);
  if (count <= 1 || threads_ <= 1 || task_ != nullptr) {  // The last: a task has tasks of its own.
    lock.unlock();
    for (std::int64_t index = 0; index < count; ++index) {
      task(index);
    }
    return;
  }
  start_helpers(std::min<std::int64_t>(threads_, count) - 1);
  task_ = &task;
  next_ = 0;
  count_ = count;
  ++runs_;
  has_work_.notify_all();
  work(lock);
  linger(lock, [&] { return running_ == 0; });
  finished_.wait(lock, [&] { return running_ == 0; });
  task_ = nullptr;
  if (thrown_) {
    std::rethrow_exception(std::exchange(thrown_, nullptr));
  }
}

void thread_pool::start_helpers(std::int64_t count) try {
  while (std::ssize(helpers_) < count) {
    const blocked_signals inherited;
    helpers_.emplace_back([this] { help(); });
  }
} catch (
    const std::system_error&) {  // The process may have no more threads. Those that there are do the work.
  threads_ = static_cast<int>(helpers_.size()) + 1;
}

void thread_pool::help() {
  std::unique_lock lock{mutex_};
  while (!stopping_) {
    work(lock);
    finished_.notify_one();
    const auto is_new = [this, seen = runs_.load()] { return runs_ != seen; };
    linger(lock, is_new);
    has_work_.wait(lock, [&] { return stopping_ || is_new(); });
  }
}

void thread_pool::work(std::unique_lock<std::mutex>& lock) {
  while (next_ < count_) {
    const std::int64_t index = next_++;
    ++running_;
    lock.unlock();
    std::exception_ptr thrown;
    try {
      (*task_)(index);
    } catch (...) {
      thrown = std::current_exception();
    }
    take(lock);
    --running_;
    if (thrown) {
      thrown_ = thrown;
      next_ = count_;
    }
  }
}

void thread_pool::linger(std::unique_lock<std::mutex>& lock, const std::function<bool()>& is_over) const {
  const auto end = std::chrono::steady_clock::now() + patience_;
  lock.unlock();
  while (!is_over() && std::chrono::steady_clock::now() < end) {
    std::this_thread::yield();
  }
  take(lock);
}

}  // namespace troupe
