#pragma once

#include <troupe/messages/error.hpp>
#include <troupe/messages/schemas/membership.pb.h>
#include <troupe/runtime/membership/responder.hpp>
#include <troupe/runtime/time.hpp>

#include <algorithm>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

namespace troupe {

/// Who is in the job, and the gatherings that wait for all of them.
class roster {
public:
  /// `head` is the node that holds this roster. Its reports count even if it has no rank.
  roster(int size, std::uint64_t head) : head_{head} { resize(size); }

  /// Goes on from another head's.
  void restore(const proto::JobRecord& record);

  /// For a job that has had no member yet.
  void resize(int size) {
    size_ = ranks_ = size;
    formed_ = size == 0;
  }

  /// Lets in the ranks below that, beyond those that the job starts with.
  void allow(int ranks) { ranks_ = ranks; }

  /// The ranks that the job starts with, and that are neither there nor gone.
  [[nodiscard]] std::vector<int> missing() const;
  [[nodiscard]] bool is_formed() const noexcept { return formed_; }

  /// Answers when every rank that the job starts with has joined or is gone. A process may take the rank of
  /// one that is gone.
  void join(const proto::Join& request, responder<proto::Roster> respond);

  /// Unless the job has formed here, all who join are sent to that address from now on. Returns whether so.
  [[nodiscard]] bool redirect(const std::string& address);

  /// Removes a member, and returns who it was. Returns nothing if it is gone already, or if its reporter is:
  /// of two members that report each other, only one is dropped.
  std::optional<proto::Departure> depart(const proto::Departure& report);

  /// When two hosts cannot hear each other, their members accuse each other in turn, which would cost both.
  /// So the first accusation picks the host that goes, and for `memory` after it those from that host are
  /// turned round.
  [[nodiscard]] proto::Departure arbitrate(proto::Departure report, time_point now, duration memory);

  /// Answers when every member has brought its value for that key, or at once if a gathering of its
  /// number has ended under an earlier head.
  void gather(const proto::Gather& request, responder<proto::Gathered> respond);

  /// A member has been through that many gatherings.
  void note_gatherings(std::int64_t count) { gatherings_ended_ = std::max(gatherings_ended_, count); }

  void recovered(int rank);

  /// Null unless it is a member.
  [[nodiscard]] const proto::Member* find(std::uint64_t node) const;
  [[nodiscard]] proto::Roster snapshot() const;

  /// Fails if the rank is gone, or was never one of the job's.
  [[nodiscard]] result<void> check_present(int rank) const;

  /// Earliest first.
  [[nodiscard]] const std::vector<proto::Departure>& departures() const noexcept { return departures_; }

  /// By rank.
  [[nodiscard]] const std::map<int, proto::Member>& members() const noexcept { return members_; }

private:
  struct arrival {
    std::string value;
    responder<proto::Gathered> respond;
  };

  struct gathering {
    bool survivors;
    std::map<int, arrival> arrivals;
  };

  void form_if_complete();
  [[nodiscard]] bool settle(const gathering& waiting);

  int size_ = 0;
  int ranks_ = 0;  // With those that were reserved.
  std::uint64_t head_;
  bool formed_ = false;
  std::optional<proto::Roster> redirection_;
  std::map<int, proto::Member> members_;
  std::vector<responder<proto::Roster>> joining_;
  std::vector<proto::Departure> departures_;
  std::set<std::pair<int, std::int64_t>> ended_early_;  // By rank and pid: before they had joined.
  std::map<std::string, gathering> gatherings_;
  std::int64_t gatherings_ended_ = 0;
  std::map<std::pair<std::string, std::string>, time_point>
      accusations_;  // By the accuser's host and the other.
};

/// Such as "rank 2 (pid 311 on host b) was lost: the connection was closed".
[[nodiscard]] error describe(const proto::Departure& departure);

}  // namespace troupe
