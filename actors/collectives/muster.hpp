#pragma once

#include <troupe/messages/collectives.pb.h>
#include <troupe/runtime/membership/roster.hpp>

#include <algorithm>
#include <map>
#include <vector>

namespace troupe {

/// A group that is forming: the job ranks that are expected, in the group's order, and those that have come.
class muster {
public:
  explicit muster(std::vector<int> ranks) : expected_{std::move(ranks)} {}

  [[nodiscard]] const std::vector<int>& expected() const noexcept { return expected_; }
  [[nodiscard]] bool expects(int rank) const { return std::ranges::count(expected_, rank) > 0; }
  [[nodiscard]] bool awaits(int rank) const { return expects(rank) && !arrivals_.contains(rank); }
  [[nodiscard]] bool is_complete() const {
    return !arrivals_.empty() && arrivals_.size() == expected_.size();
  }

  /// In rising order.
  [[nodiscard]] std::vector<int> missing() const {
    std::vector<int> ranks;
    std::ranges::copy_if(expected_, std::back_inserter(ranks),
                         [&](int rank) { return !arrivals_.contains(rank); });
    std::ranges::sort(ranks);
    return ranks;
  }

  /// The seat's rank must be awaited.
  void add(const proto::Seat& seat, responder<proto::GroupFormed> respond) {
    arrivals_.emplace(seat.member().rank(), arrival{seat, std::move(respond)});
  }

  /// Goes on without a rank, whether it has come or not.
  void excuse(int rank) {
    std::erase(expected_, rank);
    arrivals_.erase(rank);
  }

  /// Needs a muster that is complete.
  [[nodiscard]] proto::GroupFormed seats() const {
    proto::GroupFormed formed;
    for (const int rank : expected_) {
      *formed.add_seats() = arrivals_.at(rank).seat;
    }
    return formed;
  }

  /// Answers those who have come. Nobody is expected afterwards.
  void dismiss(const result<proto::GroupFormed>& outcome) {
    expected_.clear();
    for (const auto& [rank, arrived] : std::exchange(arrivals_, {})) {
      arrived.respond(outcome);
    }
  }

private:
  struct arrival {
    proto::Seat seat;
    responder<proto::GroupFormed> respond;
  };

  std::vector<int> expected_;
  std::map<int, arrival> arrivals_;
};

}  // namespace troupe
