#pragma once

#include <troupe/runtime/os/descriptor.hpp>

#include <functional>

namespace troupe {

/// The socket that `open` returns, or nothing and its errno. A child that is forked does not keep it open,
/// which would hide the death of this process from its peers.
[[nodiscard]] descriptor own_socket(const std::function<int()>& open);

}  // namespace troupe
