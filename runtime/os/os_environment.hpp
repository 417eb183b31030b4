#pragma once

#include <troupe/runtime/loop/environment.hpp>

#include <memory>

namespace troupe {

/// The real clock, sockets, files and threads.
[[nodiscard]] std::shared_ptr<environment> make_os_environment();

}  // namespace troupe
