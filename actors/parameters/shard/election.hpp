#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <optional>
#include <utility>

namespace troupe {

/// Lets one client at a time initialise a service. Each that is elected gets a higher term.
class election {
public:
  using client = std::pair<std::uint64_t, std::uint64_t>;

  /// Gets the term, or 0 once the initialisation has ended.
  using callback = std::function<void(std::int64_t)>;

  void stand(const client& candidate, callback tell) {
    if (over_ || elected_ == candidate) {
      tell(over_ ? 0 : term_);
      return;
    }
    waiting_.emplace_back(candidate, std::move(tell));
    fill_vacancy();
  }

  void withdraw(const client& gone) {
    std::erase_if(waiting_, [&](const auto& entry) { return entry.first == gone; });
    if (elected_ == gone) {
      elected_.reset();
      fill_vacancy();
    }
  }

  void close() {
    over_ = true;
    for (const auto& [candidate, tell] : std::exchange(waiting_, {})) {
      tell(0);
    }
  }

private:
  void fill_vacancy() {
    if (!elected_ && !waiting_.empty()) {
      elected_ = waiting_.front().first;
      ++term_;
      for (auto& [candidate, tell] : std::exchange(waiting_, {})) {
        stand(candidate, std::move(tell));
      }
    }
  }

  std::optional<client> elected_;
  std::int64_t term_ = 0;
  std::deque<std::pair<client, callback>> waiting_;
  bool over_ = false;
};

}  // namespace troupe
