#include <troupe/runtime/os/poller.hpp>

#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <array>

namespace troupe {

poller::poller()
    : epoll_{checked(epoll_create1(EPOLL_CLOEXEC), "making an epoll instance")},
      interrupter_{checked(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "making an eventfd")},
      interruptions_{watch(interrupter_.get(), [] {}, false)} {}

poller::subscription poller::watch(int number, std::function<void()> callback, bool for_writing) {
  const std::uint64_t id = ++watched_;
  epoll_event event{.events = EPOLLET | EPOLLIN | EPOLLRDHUP | (for_writing ? EPOLLOUT : 0U),
                    .data = {.u64 = id}};
  checked(epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, number, &event), "watching a descriptor");
  callbacks_.emplace(id, std::move(callback));
  return {nullptr, [this, id, number](void*) {
            epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, number, nullptr);
            callbacks_.erase(id);
          }};
}

std::vector<std::uint64_t> poller::wait(int milliseconds) {
  std::array<epoll_event, 64> events;
  const int count = epoll_wait(epoll_.get(), events.data(), events.size(), milliseconds);
  std::vector<std::uint64_t> ids(std::max(count, 0));  // -1 means that a signal came.
  for (std::size_t i = 0; i < ids.size(); ++i) {
    ids[i] = events[i].data.u64;
  }
  return ids;
}

void poller::dispatch(const std::vector<std::uint64_t>& events) {
  for (const std::uint64_t id : events) {
    if (const auto found = callbacks_.find(id); found != callbacks_.end()) {
      std::function{found->second}();  // A copy, because it may end its own subscription.
    }
  }
}

void poller::interrupt() {
  eventfd_write(interrupter_.get(), 1);
}

}  // namespace troupe
