#include <troupe/messages/text/fail.hpp>
#include <troupe/runtime/links/failure_detector.hpp>

#include <array>
#include <chrono>
#include <utility>

namespace troupe {

failure_detector::failure_detector(environment& home, duration timeout,
                                   std::function<void(std::uint64_t, const error&)> on_silent)
    : home_{home},
      timeout_{timeout},
      on_silent_{std::make_shared<decltype(on_silent)>(std::move(on_silent))},
      ticker_{home.every(timeout / beats_per_timeout, [this] { beat(); })} {}

void failure_detector::watch(std::uint64_t node, std::unique_ptr<stream> connection, bool between_members) {
  connection->on_ready([] {});
  const std::lock_guard lock{mutex_};
  peers_.emplace(node, peer{std::move(connection), beats_per_timeout * (between_members ? 5 : 4) / 4});
}

void failure_detector::forget(std::uint64_t node) {
  const std::lock_guard lock{mutex_};
  peers_.erase(node);
}

void failure_detector::beat() {
  const std::lock_guard lock{mutex_};
  for (auto& [node, other] : peers_) {
    std::array<std::byte, 256> bytes{};
    std::ignore = other.connection->write(std::span{bytes}.first(1));
    ++other.silent_beats;
    for (auto heard = other.connection->read(bytes); heard && heard.value() > 0;
         heard = other.connection->read(bytes)) {
      other.silent_beats = 0;
    }
    if (other.silent_beats == other.patience) {
      // Waiting for the loop lock here would stop the beats.
      home_.offload(
          [] {},
          [tell = std::weak_ptr{on_silent_}, id = node, seconds = std::chrono::duration<double>{timeout_}] {
            if (const auto alive = tell.lock()) {
              (*alive)(id, make_error(errc::timed_out, "it has been silent for {:g} s", seconds.count()));
            }
          });
    }
  }
}

}  // namespace troupe
