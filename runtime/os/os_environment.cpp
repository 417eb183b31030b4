// Who turns a node's loop.
//
// Waking a thread costs about 40 µs, and a hop between actors on one thread about 1. So a thread that waits
// in the node turns the loop itself. It spins briefly when there is nothing to do, and then sleeps in the
// poller. The node's background thread turns the loop only when no other has waited there for a whole tick. A
// training loop that comes back every few hundred microseconds therefore never changes threads, and its peers
// never need the kernel to wake it.

#include <troupe/messages/text/spelling.hpp>
#include <troupe/runtime/loop/future_state.hpp>
#include <troupe/runtime/os/offload_pool.hpp>
#include <troupe/runtime/os/os_disk.hpp>
#include <troupe/runtime/os/os_environment.hpp>
#include <troupe/runtime/os/poller.hpp>
#include <troupe/runtime/os/processors.hpp>
#include <troupe/runtime/os/tcp.hpp>
#include <troupe/runtime/os/termination.hpp>
#include <troupe/runtime/os/ticker.hpp>

#include <openssl/rand.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <climits>
#include <random>

namespace troupe {
namespace {

using namespace std::chrono_literals;

constexpr duration background_tick = 1ms;
constexpr duration spin_limit = 400us;  // Longer than trainers that share a host usually wait for each other.
constexpr duration selfish_spin = 3us;  // After this a spinning thread offers its processor to others.
constexpr duration socket_interval = 20us;  // How long a busy loop may ignore its sockets.

class os_environment final : public environment {
public:
  ~os_environment() override { os_environment::stop(); }

  [[nodiscard]] time_point now() const override { return std::chrono::steady_clock::now(); }

  [[nodiscard]] process_info process() const override {
    std::array<char, HOST_NAME_MAX + 1> host{};
    gethostname(host.data(), host.size());
    static const std::uint64_t id = std::random_device{}();
    return {.pid = getpid(), .id = id, .host = printable(host.data()), .processors = own_processors()};
  }

  [[nodiscard]] troupe::disk& disk() override { return disk_; }
  [[nodiscard]] std::shared_ptr<environment> make_sibling() override { return make_os_environment(); }
  [[nodiscard]] poller* descriptors() override { return &poller_; }

  void random_bytes(std::span<std::byte> target) override {
    if (RAND_bytes(reinterpret_cast<unsigned char*>(target.data()), static_cast<int>(target.size())) != 1) {
      fail(errc::system, "the system has no source of randomness");
    }
  }

  std::unique_ptr<listener> listen(const std::string& address, listener::accept_function accept) override {
    return listen_tcp(poller_, address, std::move(accept));
  }

  std::unique_ptr<stream> connect(const std::string& address) override {
    return connect_tcp(poller_, address);
  }

  void offload(std::function<void()> work, std::function<void()> done) override {
    offload_to(unlimited_pool_, std::move(work), std::move(done));
  }

  void offload_in_turn(std::function<void()> work, std::function<void()> done) override {
    offload_to(limited_pool_, std::move(work), std::move(done));
  }

  offloader dedicate_thread(idle_thread between) override {
    const auto pool = std::make_shared<offload_pool>(0);
    unlimited_pool_.add([pool] { pool->serve(); });
    const std::shared_ptr<offload_pool> finishing{pool.get(), [pool](offload_pool*) { pool->finish(); }};
    return [this, finishing, between](std::function<void()> work, std::function<void()> done) {
      offload_to(*finishing, std::move(work), std::move(done), between);
    };
  }

  std::shared_ptr<void> every(duration interval, std::function<void()> work) override {
    return std::make_shared<ticker>(interval, std::move(work));
  }

  std::shared_ptr<void> defer_termination(std::function<void()> on_request) override {
    return defer_signal(poller_, SIGTERM, [tell = std::move(on_request)](bool /*again*/) { tell(); });
  }

  std::shared_ptr<void> defer_interrupt(const std::function<void(bool)>& on_request) override {
    return defer_signal(poller_, SIGINT, on_request);
  }

  void start() override {
    background_ = start_quiet_thread("troupe-node", [this] { run_in_background(); });
  }

  void stop() override {
    finish_offloaded();
    if (background_.joinable()) {
      stopping_ = true;
      unpark_background();
      poller_.interrupt();
      background_.join();
      finish_offloaded();  // Its last turns may have added some.
    }
  }

  void lock_loop() override {
    if (loop_mutex_.try_lock()) {
      return;
    }
    ++queueing_;
    const time_point start = now();
    while (!loop_mutex_
                .try_lock()) {  // The holder lets go between two tasks, which is usually sooner than a futex.
      if (now() - start > spin_limit) {
        loop_mutex_.lock();
        break;
      }
      std::this_thread::yield();
    }
    --queueing_;
  }

  void unlock_loop() override {
    rouse_others();
    loop_mutex_.unlock();
  }

  void wait_until(const std::function<bool()>& done) override {
    ++waiters_;
    ++visits_;
    turn_until(done, now());
    --waiters_;
    if (parked_) {
      unpark_background();
    }
  }

private:
  /// The thread that is asleep in the poller, if any.
  struct sleeper {
    const std::function<bool()>* done = nullptr;
    time_point until;
    bool interrupted = false;
  };

  void offload_to(offload_pool& pool, std::function<void()> work, std::function<void()> done,
                  idle_thread after = idle_thread::sleeps) {
    pool.add([this, &pool, after, work = std::move(work), done = std::move(done)]() mutable {
      std::exchange(work, nullptr)();
      const detail::loop_guard guard{this};
      std::exchange(done, nullptr)();
      if (after == idle_thread::serves) {
        wait_until([&, own_visit = visits_ + 1] { return visits_ != own_visit || pool.is_needed(); });
      }
    });
  }

  void finish_offloaded() {
    while (limited_pool_.finish() || unlimited_pool_.finish()) {  // Work in either may add to the other.
    }
  }

  void run_in_background() {
    std::uint64_t seen = 0;
    while (!stopping_) {
      if (const std::uint64_t visits = visits_; visits != seen) {
        seen = visits;
        std::this_thread::sleep_for(background_tick);
      } else if (waiters_ > 0) {  // One long wait. No need to tick through it.
        parked_ = true;
        if (waiters_ > 0 && !stopping_) {
          parked_.wait(true);
        }
        std::this_thread::sleep_for(background_tick);
      } else {
        const detail::loop_guard guard{this};
        turn_until([&] { return stopping_ || visits_ != seen; }, time_point{});
      }
    }
  }

  void unpark_background() {
    parked_ = false;
    parked_.notify_one();
  }

  void turn_until(const std::function<bool()>& done, time_point last_work) {
    bool idle = false;
    while (!done()) {
      const time_point moment = now();
      const bool was_idle = std::exchange(idle, !turn(moment, idle && moment - last_work > selfish_spin));
      if (!idle || !was_idle) {
        last_work = idle && last_work == time_point{} ? last_work : moment;
        rouse_others();
        if (queueing_ > 0) {
          give_way();
        }
      } else if (moment - last_work > spin_limit) {
        sleep(done);
      } else if (queueing_ > 0 || moment - last_work > selfish_spin) {
        give_way();
      }
    }
  }

  /// Does a little of each kind of work, and returns whether there was any.
  /// A system call takes longer than a peer's answer in shared memory, so the sockets wait until it is
  /// `bored`.
  bool turn(time_point moment, bool bored) {
    bool busy = loop().poll_sources();
    busy = loop().fire_timer(moment) || busy;
    if (loop().ready_tasks() > 0) {
      loop().run_task();
      busy = true;
    }
    if (sleeper_.done == nullptr && ((bored && !busy) || moment - sockets_polled_ > socket_interval)) {
      sockets_polled_ = moment;
      const auto events = poller_.wait(0);
      poller_.dispatch(events);
      busy = busy || !events.empty();
    }
    return busy;
  }

  void give_way() {
    loop_mutex_.unlock();
    std::this_thread::yield();
    lock_loop();
  }

  void sleep(const std::function<bool()>& done) {
    if (sleeper_.done != nullptr) {
      ++followers_;
      progress_.wait(loop_mutex_);
      --followers_;
      return;
    }
    std::vector<std::uint64_t> events;
    if (loop().prepare_to_sleep()) {
      sleeper_ = {.done = &done, .until = loop().next_timer().value_or(time_point::max())};
      const auto milliseconds =
          std::chrono::ceil<std::chrono::milliseconds>(std::min<duration>(sleeper_.until - now(), 1h));
      loop_mutex_.unlock();
      events = poller_.wait(static_cast<int>(std::max(milliseconds, 0ms).count()));
      lock_loop();
      sleeper_ = {};
    }
    loop().woke_up();
    poller_.dispatch(events);
    rouse_others();
  }

  /// Wakes the threads that what this one has done may concern.
  void rouse_others() {
    if (followers_ > 0) {
      progress_.notify_all();
    }
    if (sleeper_.done != nullptr && !sleeper_.interrupted &&
        ((*sleeper_.done)() || loop().next_timer().value_or(time_point::max()) < sleeper_.until ||
         !loop().prepare_to_sleep())) {
      sleeper_.interrupted = true;
      poller_.interrupt();
    }
  }

  poller poller_;
  os_disk disk_;
  offload_pool limited_pool_{32};
  offload_pool unlimited_pool_{SIZE_MAX};

  std::mutex loop_mutex_;
  std::atomic<int> queueing_ = 0;  // Threads that want the loop lock.
  sleeper sleeper_;
  std::condition_variable_any progress_;
  int followers_ = 0;  // Threads that wait for `progress_`, because another has the poller.
  time_point sockets_polled_;

  std::thread background_;
  std::atomic<int> waiters_ = 0;
  std::atomic<std::uint64_t> visits_ = 0;
  std::atomic<bool> parked_ = false;
  std::atomic<bool> stopping_ = false;
};

}  // namespace

std::shared_ptr<environment> make_os_environment() {
  return std::make_shared<os_environment>();
}

}  // namespace troupe
