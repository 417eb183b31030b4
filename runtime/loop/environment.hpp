#pragma once

#include <troupe/messages/array.hpp>
#include <troupe/messages/schemas/wire.pb.h>
#include <troupe/runtime/actor_context.hpp>
#include <troupe/runtime/disk.hpp>
#include <troupe/runtime/links/stream.hpp>
#include <troupe/runtime/loop/event_loop.hpp>
#include <troupe/runtime/os/processors.hpp>

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace troupe {

class node;
class poller;
class timeline;

struct process_info {
  std::int64_t pid = 0;
  std::uint64_t id = 0;  ///< Tells apart the processes of containers that have one host name and one pid.
  std::string host;
  processor_set processors;
  bool simulated = false;
};

/// A message as it reaches an actor, or a reply as it reaches its caller.
struct delivery {
  std::string_view receiver;  ///< Empty for a reply.
  int sender_rank;
  const google::protobuf::MessageLite* body;  ///< Null for an empty reply or a failure.
  std::span<const array> arrays;
  const error* failure;
};

/// Everything that reaches a node from outside: time, randomness, the network, the disk, threads and waiting.
/// There is one for the operating system and one for the simulator.
///
/// A node's state has one lock, the *loop lock*. The thread that holds it runs the node's tasks and actors.
/// Unless they say otherwise, these functions need it.
class environment {
public:
  virtual ~environment() = default;

  [[nodiscard]] event_loop& loop() noexcept { return loop_; }

  /// Safe without the loop lock.
  [[nodiscard]] virtual time_point now() const = 0;

  /// Safe without the loop lock.
  [[nodiscard]] virtual process_info process() const = 0;

  /// Safe without the loop lock.
  [[nodiscard]] virtual troupe::disk& disk() = 0;

  /// The environment of a second node in this process. Safe without the loop lock.
  [[nodiscard]] virtual std::shared_ptr<environment> make_sibling() = 0;

  /// From now on the loop turns even while no thread waits in the node. Safe without the loop lock.
  virtual void start() = 0;

  /// Undoes `start`, and waits for offloaded work. Call it without the loop lock. It may be repeated.
  virtual void stop() = 0;

  /// Unpredictable, except in a simulation.
  virtual void random_bytes(std::span<std::byte> target) = 0;

  /// Addresses are HOST:PORT. Port 0 lets the system pick.
  [[nodiscard]] virtual std::unique_ptr<listener> listen(const std::string& address,
                                                         listener::accept_function accept) = 0;

  /// Returns at once. If the connection fails, reading from it says why: `errc::not_found` for a name that
  /// does not resolve.
  [[nodiscard]] virtual std::unique_ptr<stream> connect(const std::string& address) = 0;

  /// Runs `work` on another thread without the loop lock, and then `done` with it. Neither may throw. After a
  /// simulated crash `work` may be left out.
  virtual void offload(std::function<void()> work, std::function<void()> done) = 0;

  /// The same for work of which there may be any amount. It waits for one of a limited number of threads,
  /// which `offload` never does.
  virtual void offload_in_turn(std::function<void()> work, std::function<void()> done) {
    offload(std::move(work), std::move(done));
  }

  /// The same, always on one thread, which ends after the result has been dropped.
  using offloader = std::function<void(std::function<void()> work, std::function<void()> done)>;
  [[nodiscard]] virtual offloader dedicate_thread(idle_thread /*between*/) {
    return std::bind_front(&environment::offload, this);
  }

  /// Calls `work` after every `interval` while the result lives, without the loop lock and whoever holds
  /// that. It may use `offload`, and streams that nothing else uses.
  [[nodiscard]] virtual std::shared_ptr<void> every(duration interval, std::function<void()> work) = 0;

  /// While the result lives, a request to end the process (SIGTERM) only calls `on_request`. It takes effect
  /// when the last such result is dropped, which needs the loop lock.
  [[nodiscard]] virtual std::shared_ptr<void> defer_termination(std::function<void()> on_request) = 0;

  /// The same for Ctrl-C (SIGINT). But a second one takes effect at once, and calls `on_request` with true.
  [[nodiscard]] virtual std::shared_ptr<void> defer_interrupt(
      const std::function<void(bool)>& /*on_request*/) {
    return nullptr;
  }

  /// Turns the loop on the calling thread until `done()`.
  virtual void wait_until(const std::function<bool()>& done) = 0;

  /// Null where there are no file descriptors, and so no shared memory.
  [[nodiscard]] virtual poller* descriptors() { return nullptr; }

  /// Whether the node has crashed, which only a simulated one lives to see. Its actors then take no more
  /// messages, and `wait_until` throws, or returns early if an exception is on its way already.
  [[nodiscard]] virtual bool halted() const { return false; }

  /// If set, sees every delivery.
  std::function<void(const delivery&)> observer;

  /// Null unless the job is traced.
  timeline* recorder = nullptr;

  /// Set while a node lives here. Gives one line for each of its calls that is unanswered.
  std::function<std::vector<std::string>()> list_waits;

  /// Writes a warning to the log of the node that lives here.
  std::function<void(std::string_view)> warn = [](std::string_view) {};

  /// The environment whose loop lock the calling thread holds, if any.
  [[nodiscard]] static environment*& held() noexcept;

  /// Use `loop_guard` instead.
  virtual void lock_loop() = 0;
  virtual void unlock_loop() = 0;

  /// Starts a timer that is due in `delay`, however long that is.
  event_loop::timer after(duration delay, event_loop::task work,
                          event_loop::timer_kind kind = event_loop::timer_kind::ordinary) {
    const time_point start = now();
    return loop_.start_timer(start + std::min(delay, time_point::max() - start), std::move(work), kind);
  }

  /// `wait_until` with a time limit. Returns `done()`.
  bool wait_at_most(duration limit, const std::function<bool()>& done,
                    event_loop::timer_kind kind = event_loop::timer_kind::ordinary) {
    const auto late = std::make_shared<bool>();  // The timer outlives a wait that throws.
    const event_loop::timer timer = after(limit, [late] { *late = true; }, kind);
    wait_until([&] { return *late || done(); });
    loop_.cancel(timer);
    return done();
  }

  [[nodiscard]] std::uint64_t random_number() {
    std::uint64_t number = 0;
    random_bytes(std::as_writable_bytes(std::span{&number, 1}));
    return number;
  }

private:
  event_loop loop_;
};

/// It lives for as long as any handle to the node.
[[nodiscard]] environment& environment_of(const node& home);

}  // namespace troupe
