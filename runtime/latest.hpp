#pragma once

// One writer, many readers, and only the newest value matters: weights for rollout workers, say.

#include <troupe/messages/message.hpp>
#include <troupe/runtime/node.hpp>

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace troupe {
namespace detail {

struct published_value {
  std::string type;
  std::string body;
  std::vector<array> arrays;
};

/// Returns the function that publishes. The name ends when that function's last copy goes. `on_claimed`
/// hears whether the name was free. Without it, a refusal is logged.
[[nodiscard]] std::function<void(published_value)> start_publishing(
    node& home, const std::string& name, std::function<void(result<void>)> on_claimed = {});

/// Returns the function that asks for the next value.
[[nodiscard]] std::function<future<published_value>()> start_reading(node& home, const std::string& name);

}  // namespace detail

template <class Body>
class publisher {
public:
  publisher(node& home, const std::string& name) : publish_{detail::start_publishing(home, name)} {}

  /// Replaces the value, and freezes its arrays. It never waits for a reader, and keeps no older value for
  /// one. Throws if it has turned out that another publisher has the name.
  void publish(message<Body> value) {
    publish_({value.body.GetTypeName(), detail::to_bytes(value.body), std::move(value.arrays)});
  }

private:
  std::function<void(detail::published_value)> publish_;
};

template <class Body>
class subscriber {
public:
  subscriber(node& home, const std::string& name) : read_{detail::start_reading(home, name)} {}

  /// The newest value, as soon as there is one that this subscriber has not had. It has no time limit, and
  /// fails when the publisher is gone. What comes for a future that timed out or was cancelled goes to the
  /// next.
  [[nodiscard]] future<message<Body>> next_async() {
    return future_from(read_).then([](detail::published_value published) {
      message<Body> value{{}, std::move(published.arrays)};
      if (published.type != value.body.GetTypeName() || !value.body.ParseFromString(published.body)) {
        throw error{errc::invalid_argument,
                    "the published value is a " + published.type + ", not a " + value.body.GetTypeName()};
      }
      return value;
    });
  }

  message<Body> next() {
    return detail::block_on([&] { return next_async(); });
  }

private:
  std::function<future<detail::published_value>()> read_;
};

}  // namespace troupe
