#include <troupe/messages/text/fail.hpp>
#include <troupe/runtime/links/failure_detector.hpp>

#include <array>
#include <chrono>
#include <utility>

namespace troupe {
namespace {

constexpr int beats_before_probe = 4;
constexpr int beats_between_probes = 2;

}  // namespace

failure_detector::failure_detector(environment& home, duration timeout, handlers events)
    : home_{home},
      timeout_{timeout},
      handlers_{std::make_shared<handlers>(std::move(events))},
      ticker_{home.every(timeout / beats_per_timeout, [this] { beat(); })} {}

void failure_detector::watch(std::uint64_t node, std::unique_ptr<stream> connection, watch_terms terms) {
  connection->on_ready([] {});
  const std::lock_guard lock{mutex_};
  peers_.emplace(node, peer{std::move(connection), beats_per_timeout * (terms.between_members ? 5 : 4) / 4,
                            terms.probes});
}

void failure_detector::note_reachable(std::uint64_t node) {
  const std::lock_guard lock{mutex_};
  if (const auto found = peers_.find(node); found != peers_.end()) {
    found->second.extra_beats = found->second.patience + beats_before_probe;
  }
}

bool failure_detector::is_silent(std::uint64_t node) {
  const std::lock_guard lock{mutex_};
  const auto found = peers_.find(node);
  return found != peers_.end() && found->second.is_lost;
}

void failure_detector::tell(std::function<void(const handlers&)> news) {
  home_.offload([] {},
                [events = std::weak_ptr{handlers_}, news = std::move(news)] {
                  if (const auto alive = events.lock()) {
                    news(*alive);
                  }
                });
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
      other.silent_beats = other.extra_beats = 0;
      other.is_lost = false;
    }
    if (other.is_lost) {
      continue;
    }
    if (other.silent_beats >= other.patience + other.extra_beats) {
      other.is_lost = true;
      tell([id = node, seconds = std::chrono::duration<double>{timeout_}](const handlers& events) {
        events.on_silent(id, make_error(errc::timed_out, "it has been silent for {:g} s", seconds.count()));
      });
    } else if (other.is_probed && other.extra_beats == 0 && other.silent_beats >= beats_before_probe &&
               other.silent_beats % beats_between_probes == 0) {
      tell([id = node](const handlers& events) { events.probe(id); });
    }
  }
}

}  // namespace troupe
