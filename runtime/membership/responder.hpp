#pragma once

#include <troupe/messages/error.hpp>

#include <functional>

namespace troupe {

/// Takes the answer to a request that may have to wait.
template <class T>
using responder = std::function<void(result<T>)>;

}  // namespace troupe
