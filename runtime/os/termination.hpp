#pragma once

#include <troupe/runtime/os/poller.hpp>

#include <functional>
#include <memory>

namespace troupe {

/// `environment::defer_termination` for SIGTERM. A process that ignores the signal goes on ignoring it.
[[nodiscard]] std::shared_ptr<void> defer_sigterm(poller& events, std::function<void()> on_request);

}  // namespace troupe
