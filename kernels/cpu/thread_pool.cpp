#include <troupe/kernels/cpu/thread_pool.hpp>

#include <algorithm>
#include <utility>

namespace troupe::cpu {

thread_pool::~thread_pool() {
  const std::lock_guard lock{mutex_};
  stopping_ = true;
  has_work_.notify_all();
}

void thread_pool::run(std::int64_t count, const std::function<void(std::int64_t)>& task) {
  std::unique_lock lock{mutex_};
  if (count <= 1 || threads_ <= 1 || task_ != nullptr) {  // The last: a task has tasks of its own.
    lock.unlock();
    for (std::int64_t index = 0; index < count; ++index) {
      task(index);
    }
    return;
  }
  while (std::ssize(helpers_) + 1 < std::min<std::int64_t>(threads_, count)) {
    helpers_.emplace_back([this] { help(); });
  }
  task_ = &task;
  next_ = 0;
  count_ = count;
  has_work_.notify_all();
  work(lock);
  finished_.wait(lock, [&] { return running_ == 0; });
  task_ = nullptr;
  if (thrown_) {
    std::rethrow_exception(std::exchange(thrown_, nullptr));
  }
}

void thread_pool::help() {
  std::unique_lock lock{mutex_};
  while (!stopping_) {
    work(lock);
    finished_.notify_one();
    has_work_.wait(lock, [&] { return stopping_ || next_ < count_; });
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
    lock.lock();
    --running_;
    if (thrown) {
      thrown_ = thrown;
      next_ = count_;
    }
  }
}

}  // namespace troupe::cpu
