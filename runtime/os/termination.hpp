#pragma once

#include <troupe/runtime/os/poller.hpp>
#include <troupe/runtime/time.hpp>

#include <csignal>
#include <functional>
#include <memory>

namespace troupe {

/// SIGINTs that are this close count as one. `timeout` sends one to a process, and one to its group.
inline constexpr duration same_interrupt = std::chrono::milliseconds{200};

/// `environment::defer_termination` for SIGTERM, and `defer_interrupt` for SIGINT. A process that ignores the
/// signal goes on ignoring it.
[[nodiscard]] std::shared_ptr<void> defer_signal(poller& events, int number,
                                                 std::function<void(bool)> on_request);

}  // namespace troupe
