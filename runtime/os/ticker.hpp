#pragma once

#include <troupe/runtime/os/quiet_thread.hpp>
#include <troupe/runtime/time.hpp>

#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>
#include <utility>

namespace troupe {

/// A thread that calls a function after every interval, until it is destroyed. It makes up for no lost time.
class ticker {
public:
  ticker(duration interval, std::function<void()> work)
      : thread_{start_quiet_thread("troupe-pulse", [this, interval, work = std::move(work)] {
          for (std::unique_lock lock{mutex_};
               !woken_.wait_for(lock, interval, [this] { return stopping_; });) {
            work();
          }
        })} {}

  ~ticker() {
    {
      const std::lock_guard lock{mutex_};
      stopping_ = true;
    }
    woken_.notify_one();
    thread_.join();
  }

  ticker(const ticker&) = delete;
  ticker& operator=(const ticker&) = delete;

private:
  std::mutex mutex_;
  std::condition_variable woken_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace troupe
