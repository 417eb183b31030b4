#pragma once

#include <troupe/messages/schemas/collectives.pb.h>
#include <troupe/runtime/membership/responder.hpp>

#include <map>
#include <set>
#include <utility>
#include <vector>

namespace troupe {

/// A group that is forming: the members that are expected, and those that have come. They are known by
/// their position in the list of job ranks that it is made with.
class pending_group {
public:
  explicit pending_group(std::vector<int> job_ranks) : job_ranks_{std::move(job_ranks)} {
    for (int position = 0; position < std::ssize(job_ranks_); ++position) {
      awaited_.insert(position);
    }
  }

  [[nodiscard]] const std::vector<int>& job_ranks() const noexcept { return job_ranks_; }
  [[nodiscard]] bool awaits(int position) const { return awaited_.contains(position); }
  [[nodiscard]] bool is_complete() const { return !arrivals_.empty() && awaited_.empty(); }

  /// The job ranks of those that are awaited, in rising order.
  [[nodiscard]] std::vector<int> missing_ranks() const {
    std::set<int> ranks;
    for (const int position : awaited_) {
      ranks.insert(job_ranks_[position]);
    }
    return {ranks.begin(), ranks.end()};
  }

  /// The position must be awaited.
  void add(int position, const proto::Participant& participant, responder<proto::GroupFormed> respond) {
    awaited_.erase(position);
    arrivals_.emplace(position, arrival{participant, std::move(respond)});
  }

  /// Goes on without a member, unless it has come.
  void stop_awaiting(int position) { awaited_.erase(position); }
  void stop_awaiting_all() { awaited_.clear(); }

  /// Goes on without a member, whether it has come or not.
  void remove(int position) {
    awaited_.erase(position);
    arrivals_.erase(position);
  }

  /// Those who have come, in order.
  [[nodiscard]] proto::GroupFormed formed() const {
    proto::GroupFormed all;
    for (const auto& [position, arrived] : arrivals_) {
      *all.add_participants() = arrived.participant;
    }
    return all;
  }

  /// Answers those who have come. Nobody is expected afterwards.
  void dismiss(const result<proto::GroupFormed>& outcome) {
    awaited_.clear();
    for (const auto& [rank, arrived] : std::exchange(arrivals_, {})) {
      arrived.respond(outcome);
    }
  }

private:
  struct arrival {
    proto::Participant participant;
    responder<proto::GroupFormed> respond;
  };

  std::vector<int> job_ranks_;
  std::set<int> awaited_;
  std::map<int, arrival> arrivals_;
};

}  // namespace troupe
