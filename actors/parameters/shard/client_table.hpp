#pragma once

#include <troupe/actors/parameters/shard/election.hpp>
#include <troupe/messages/schemas/recovery.pb.h>

#include <map>
#include <optional>
#include <vector>

namespace troupe {

/// A shard's list of its clients, and of where each trainer is.
class client_table {
public:
  using client = election::client;

  /// What a client says of itself.
  struct claim {
    int trainer;  ///< -1 for none.
    int trainers;
  };

  struct departure {
    claim who;
    std::optional<std::int64_t> last_number;  ///< Of its pushes. Absent if it was lost.
  };

  /// Throws if another client is that trainer. May be repeated.
  void attach(const client& id, claim given);

  /// The trainer will come from that node, unless it has come already.
  void expect(claim trainer, std::uint64_t node) { homes_.try_emplace(trainer.trainer, trainer, node); }

  /// A client that `stays` only stops being a trainer.
  void detach(const client& id, bool stays, std::int64_t last_number);

  /// Gives the clients that were on the node.
  [[nodiscard]] std::vector<client> lose(std::uint64_t node);

  /// Forgets what clients who counted another number of trainers have claimed. They are refused later.
  void settle(int trainers);

  /// Those since the last call.
  [[nodiscard]] std::vector<departure> take_departures();

  /// What it knows of a trainer. Only the departures that have been taken count.
  [[nodiscard]] proto::Seat seat(int trainer) const;
  /// For a shard that has had no client: takes over what the others know.
  void adopt(const proto::Seat& known, int trainers);
  [[nodiscard]] bool all_absent(int trainers) const { return std::cmp_equal(absent_.size(), trainers); }

  /// Whether the departures that have not been taken are of as many trainers as they all count.
  [[nodiscard]] bool all_departed() const;

  [[nodiscard]] const std::map<client, claim>& clients() const noexcept { return clients_; }

private:
  std::map<client, claim> clients_;
  std::map<int, std::pair<claim, std::uint64_t>>
      homes_;  // Also of those who have left: their pushes may not have.
  std::vector<departure> departures_;
  std::map<int, std::optional<std::int64_t>> absent_;  // As in a departure, by trainer.
};

}  // namespace troupe
